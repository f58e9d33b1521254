"""Front ends that both train and predict: ``KerasModel``, and the stages for Spark ML."""
