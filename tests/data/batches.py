import numpy as np


def planned_batches(plan, epoch):
    """The source positions in each batch, gathered from all workers."""
    slots = plan.slots(np.arange(plan.records))
    batches = [[] for _ in range(plan.steps)]
    for rank in range(plan.workers):
        own = np.flatnonzero(plan.owners(slots) == rank)
        order = own[np.argsort(slots[own])][plan.epoch_order(rank, epoch)]
        for step, batch in enumerate(batches):
            batch.extend(order[plan.span(rank, step)])
    return [np.array(batch) for batch in batches]
