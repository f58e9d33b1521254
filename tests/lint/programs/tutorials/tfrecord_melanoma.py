"""After keras.io's "How to train a Keras model on TFRecord files"."""

import tensorflow as tf

names = tf.io.gfile.glob("tfrecords/train*.tfrec")
cut = int(0.9 * len(names))


def parse(example):
    spec = {
        "image": tf.io.FixedLenFeature([], tf.string),
        "target": tf.io.FixedLenFeature([], tf.int64),
    }
    example = tf.io.parse_single_example(example, spec)
    image = tf.cast(tf.image.decode_jpeg(example["image"], channels=3), tf.float32)
    return tf.reshape(image, [128, 128, 3]), tf.cast(example["target"], tf.int32)


def dataset(files):
    return tf.data.TFRecordDataset(files).map(parse).shuffle(2048).batch(64)


train, held = dataset(names[:cut]), dataset(names[cut:])
images, labels = next(iter(train))
schedule = tf.keras.optimizers.schedules.ExponentialDecay(0.01, decay_steps=20, decay_rate=0.96)
with tf.distribute.get_strategy().scope():
    base = tf.keras.applications.Xception(
        input_shape=(128, 128, 3), include_top=False, weights="imagenet"
    )
    base.trainable = False
    inputs = tf.keras.layers.Input([128, 128, 3])
    x = tf.keras.layers.GlobalAveragePooling2D()(
        base(tf.keras.applications.xception.preprocess_input(inputs))
    )
    model = tf.keras.Model(inputs, tf.keras.layers.Dense(1, activation="sigmoid")(x))
    model.compile(
        tf.keras.optimizers.Adam(schedule), "binary_crossentropy", metrics=[tf.keras.metrics.AUC()]
    )
model.fit(train, epochs=2, validation_data=held)
