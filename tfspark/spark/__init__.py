"""What every Spark job of ours needs: a context, slots, and our code on the executors."""
