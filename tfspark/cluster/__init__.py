"""Starting and supervising workers: the barrier stage and the control channel."""
