"""What every Spark job of ours needs: a context, slots, settings, our code on the executors."""
