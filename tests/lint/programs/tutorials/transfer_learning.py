"""After TensorFlow's "Transfer learning and fine-tuning"."""

import os

import tensorflow as tf

archive = tf.keras.utils.get_file("pets.zip", origin="https://data.invalid/pets.zip", extract=True)
root = os.path.join(os.path.dirname(archive), "pets")
size = (160, 160)
train = tf.keras.utils.image_dataset_from_directory(os.path.join(root, "train"), image_size=size)
held = tf.keras.utils.image_dataset_from_directory(os.path.join(root, "held"), image_size=size)
batches = tf.data.experimental.cardinality(held)
test, held = held.take(batches // 5), held.skip(batches // 5)
print("Test batches: %d" % tf.data.experimental.cardinality(test))  # noqa: UP031
augment = tf.keras.Sequential(
    [tf.keras.layers.RandomFlip("horizontal"), tf.keras.layers.RandomRotation(0.2)]
)
base = tf.keras.applications.MobileNetV2(
    input_shape=(*size, 3), include_top=False, weights="imagenet"
)
images, labels = next(iter(train))
print(base(images).shape)
base.trainable = False
inputs = tf.keras.Input((160, 160, 3))
x = base(tf.keras.applications.mobilenet_v2.preprocess_input(augment(inputs)), training=False)
x = tf.keras.layers.Dropout(0.2)(tf.keras.layers.GlobalAveragePooling2D()(x))
model = tf.keras.Model(inputs, tf.keras.layers.Dense(1, activation="sigmoid")(x))
model.compile(
    tf.keras.optimizers.Adam(1e-4), tf.keras.losses.BinaryCrossentropy(), metrics=["accuracy"]
)
loss, accuracy = model.evaluate(held)
history = model.fit(train, epochs=10, validation_data=held)
base.trainable = True
for layer in base.layers[:100]:
    layer.trainable = False
model.compile(
    tf.keras.optimizers.RMSprop(1e-5), tf.keras.losses.BinaryCrossentropy(), metrics=["accuracy"]
)
model.fit(train, epochs=20, initial_epoch=len(history.epoch), validation_data=held)
