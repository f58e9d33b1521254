"""After TensorFlow's "Image classification"."""

import pathlib

import matplotlib.pyplot as plt
import numpy as np
import PIL.Image
import tensorflow as tf
from tensorflow.keras import layers

archive = tf.keras.utils.get_file(
    "flowers.tar", origin="https://data.invalid/flowers.tgz", extract=True
)
folder = pathlib.Path(archive).with_suffix("")
print(len(list(folder.glob("*/*.jpg"))))
roses = list(folder.glob("roses/*"))
PIL.Image.open(str(roses[0]))
options = {"validation_split": 0.2, "seed": 123, "image_size": (180, 180), "batch_size": 32}
train = tf.keras.utils.image_dataset_from_directory(folder, subset="training", **options)
held = tf.keras.utils.image_dataset_from_directory(folder, subset="validation", **options)
class_names = train.class_names
for images, labels in train.take(1):
    for i in range(9):
        plt.subplot(3, 3, i + 1)
        plt.imshow(images[i].numpy().astype("uint8"))
        plt.title(class_names[labels[i]])
train = train.cache().shuffle(1000).prefetch(tf.data.AUTOTUNE)
model = tf.keras.Sequential(
    [
        layers.Rescaling(1.0 / 255, input_shape=(180, 180, 3)),
        layers.Conv2D(16, 3, padding="same", activation="relu"),
        layers.MaxPooling2D(),
        layers.Conv2D(32, 3, padding="same", activation="relu"),
        layers.MaxPooling2D(),
        layers.Flatten(),
        layers.Dense(32, activation="relu"),
        layers.Dense(len(class_names)),
    ]
)
model.compile(
    "adam", tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"]
)
history = model.fit(train, validation_data=held, epochs=10)
plt.plot(range(10), history.history["accuracy"])
picture = tf.keras.utils.load_img(
    tf.keras.utils.get_file(origin="https://data.invalid/sunflower.jpg"), target_size=(180, 180)
)
score = tf.nn.softmax(model.predict(tf.expand_dims(tf.keras.utils.img_to_array(picture), 0))[0])
print(f"{class_names[np.argmax(score)]}, {100 * np.max(score):.2f} percent")
