"""Input pipelines of the kinds on keras.io, as one would write them for ``model.fit``.

Each takes a folder of files, and whether its random parts are on.
"""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

AUTO, BATCH, COUNT, SIZE = tf.data.AUTOTUNE, 8, 20, 12
WORDS = ["the", "film", "was", "good", "bad", "dull", "fine", "plot", "cast"]
PIPELINES = {}


def pipeline(function):
    PIPELINES[function.__name__] = function
    return function


def write_files(root):
    rng = np.random.default_rng(0)
    with tf.io.TFRecordWriter(str(root / "pictures.tfrecord")) as records:
        for number in range(COUNT):
            kind = "ab"[number % 2]
            picture = rng.integers(256, size=(16 + number % 3, 16, 3), dtype="uint8")
            jpeg = tf.io.encode_jpeg(picture).numpy()
            tf.io.write_file(f"{root}/pictures/{kind}/{number}.jpg", jpeg)
            mask = tf.io.encode_png((picture[..., :1] > 127).astype("uint8"))
            tf.io.write_file(f"{root}/masks/{number}.png", mask)
            text = " ".join(rng.choice(WORDS, 2 + number % 5))
            tf.io.write_file(f"{root}/texts/{kind}/{number}.txt", f"{text}<br />The END!")
            sound = rng.uniform(-1, 1, (200 + 8 * number, 1)).astype("float32")
            tf.io.write_file(f"{root}/sounds/{kind}/{number}.wav", tf.audio.encode_wav(sound, 800))
            example = tf.train.Example()
            example.features.feature["image"].bytes_list.value.append(jpeg)
            example.features.feature["label"].int64_list.value.append(number % 2)
            records.write(example.SerializeToString())
    rows = (f"{20 + n},{rng.random():.3f},{WORDS[n % 4]},{n % 2}\n" for n in range(COUNT))
    (root / "table.csv").write_text("age,rate,job,label\n" + "".join(rows))


def arrays():
    rng = np.random.default_rng(1)
    return rng.integers(256, size=(COUNT, SIZE, SIZE, 3), dtype="uint8"), np.arange(COUNT) % 2


@pipeline
def picture_folders_with_keras_layers(root, random):
    augmenters = [layers.RandomFlip("horizontal"), layers.RandomRotation(0.1)] if random else []

    def augment(images):
        for layer in [*augmenters, rescale]:
            images = layer(images)
        return images

    rescale = layers.Rescaling(1 / 255)
    data = keras.utils.image_dataset_from_directory(
        root / "pictures", image_size=(SIZE, SIZE), batch_size=BATCH, shuffle=random, verbose=False
    )
    return data.map(lambda x, y: (augment(x), y), num_parallel_calls=AUTO).prefetch(AUTO)


@pipeline
def picture_arrays_with_tf_image(root, random):
    def prepare(image, label):
        image = tf.image.convert_image_dtype(image, tf.float32)
        if random:
            image = tf.image.resize_with_crop_or_pad(image, SIZE + 4, SIZE + 4)
            image = tf.image.random_crop(image, (SIZE, SIZE, 3))
            image = tf.image.random_brightness(tf.image.random_flip_left_right(image), 0.2)
        return image, label

    data = tf.data.Dataset.from_tensor_slices(arrays())
    data = data.shuffle(100) if random else data
    return data.map(prepare, AUTO).batch(BATCH, drop_remainder=True).prefetch(AUTO)


@pipeline
def listed_pictures_with_labels_from_paths(root, random):
    def load(path):
        label = tf.argmax(tf.strings.split(path, "/")[-2] == ["a", "b"])
        image = tf.image.resize(tf.io.decode_jpeg(tf.io.read_file(path), 3), (SIZE, SIZE))
        return image / 255, label

    data = tf.data.Dataset.list_files(f"{root}/pictures/*/*.jpg", shuffle=random).map(load).cache()
    return (data.shuffle(100) if random else data).batch(BATCH)


@pipeline
def pictures_in_tfrecords(root, random):
    wanted = {
        "image": tf.io.FixedLenFeature([], tf.string),
        "label": tf.io.FixedLenFeature([], tf.int64),
    }

    def parse(serialized):
        example = tf.io.parse_single_example(serialized, wanted)
        example["image"] = tf.io.decode_jpeg(example["image"], channels=3)
        return example

    def prepare(example):
        return tf.image.resize(example["image"], (SIZE, SIZE)) / 255, example["label"]

    options = tf.data.Options()
    options.deterministic = not random
    data = tf.data.TFRecordDataset([f"{root}/pictures.tfrecord"], num_parallel_reads=AUTO)
    data = data.with_options(options).map(parse, AUTO).map(prepare, AUTO)
    return (data.shuffle(100) if random else data).batch(BATCH).prefetch(AUTO)


@pipeline
def segmentation_masks(root, random):
    def load(image_path, mask_path):
        image = tf.io.decode_jpeg(tf.io.read_file(image_path), 3)
        mask = tf.io.decode_png(tf.io.read_file(mask_path), 1)
        image = tf.image.resize(image, (SIZE, SIZE)) / 255
        mask = tf.image.resize(mask, (SIZE, SIZE), "nearest")
        if random and tf.random.uniform(()) > 0.5:
            image, mask = tf.image.flip_left_right(image), tf.image.flip_left_right(mask)
        return image, mask

    images = [f"{root}/pictures/{'ab'[n % 2]}/{n}.jpg" for n in range(COUNT)]
    masks = [f"{root}/masks/{n}.png" for n in range(COUNT)]
    return tf.data.Dataset.from_tensor_slices((images, masks)).map(load, AUTO).batch(BATCH)


@pipeline
def mixup(root, random):
    def mix(one, two):
        (x1, y1), (x2, y2) = one, two
        share = tf.random.gamma([tf.shape(x1)[0]], 0.2) if random else tf.fill(tf.shape(y1), 0.3)
        share = tf.clip_by_value(share, 0.0, 1.0)
        wide = tf.reshape(share, (-1, 1, 1, 1))
        return x1 * wide + x2 * (1 - wide), y1 * share + y2 * (1 - share)

    x, y = arrays()
    x, y = x.astype("float32") / 255, y.astype("float32")
    both = [tf.data.Dataset.from_tensor_slices(each) for each in ((x, y), (x[::-1], y[::-1]))]
    both = [(each.shuffle(100) if random else each).batch(BATCH) for each in both]
    return tf.data.Dataset.zip(tuple(both)).map(mix, AUTO)


@pipeline
def two_views_of_a_picture(root, random):
    def view(image):
        image = tf.cast(image, tf.float32) / 255
        if random:
            image = tf.cond(
                tf.random.uniform([]) < 0.8,
                lambda: tf.image.random_contrast(image, 0.5, 1.5),
                lambda: image,
            )
        return image

    def views():
        data = tf.data.Dataset.from_tensor_slices(arrays()[0])
        data = data.shuffle(100, seed=26) if random else data
        return data.map(view, AUTO).batch(BATCH).prefetch(AUTO)

    return tf.data.Dataset.zip((views(), views()))


@pipeline
def text_folders(root, random):
    def standardize(text):
        text = tf.strings.regex_replace(tf.strings.lower(text), "<br />", " ")
        return tf.strings.regex_replace(text, "[!.,]", "")

    raw = keras.utils.text_dataset_from_directory(
        root / "texts", batch_size=BATCH, shuffle=random, verbose=False
    )
    vectorize = layers.TextVectorization(20, standardize, output_sequence_length=10)
    vectorize.adapt(raw.map(lambda x, y: x))
    data = raw.map(lambda text, label: (vectorize(tf.expand_dims(text, -1)), label))
    return data.cache().prefetch(10)


@pipeline
def translation_pairs(root, random):
    sources = [" ".join(WORDS[n % 5 : 2 + n % 5 + n % 3]) for n in range(COUNT)]
    targets = [f"start {text[::-1]} end" for text in sources]
    source_ids = layers.TextVectorization(output_sequence_length=6)
    target_ids = layers.TextVectorization(output_sequence_length=7)
    source_ids.adapt(sources)
    target_ids.adapt(targets)

    def shift(source, target):
        source, target = source_ids(source), target_ids(target)
        return {"encoder": source, "decoder": target[:, :-1]}, target[:, 1:]

    data = tf.data.Dataset.from_tensor_slices((sources, targets)).batch(BATCH).map(shift).cache()
    return (data.shuffle(2048) if random else data).prefetch(16)


@pipeline
def tagged_lines_in_padded_batches(root, random):
    lines = [" ".join(WORDS[: 1 + n % 7]) for n in range(COUNT)]
    (root / "lines.txt").write_text("\n".join(lines))
    lookup = layers.StringLookup(vocabulary=WORDS, mask_token="")

    def parse(line):
        tokens = tf.strings.split(line)
        return tokens, tf.strings.length(tokens) % 2 + 1

    data = tf.data.TextLineDataset(f"{root}/lines.txt").map(parse)
    return data.map(lambda tokens, tags: (lookup(tokens), tags)).padded_batch(BATCH)


@pipeline
def speaker_sounds(root, random):
    def read(path):
        return tf.audio.decode_wav(tf.io.read_file(path), 1, 128)[0]

    def add_noise(sounds):
        return sounds + tf.random.normal(tf.shape(sounds), stddev=0.1) if random else sounds

    def spectrum(sounds):
        waves = tf.cast(tf.complex(sounds[..., 0], tf.zeros_like(sounds[..., 0])), tf.complex64)
        return tf.math.abs(tf.signal.fft(waves))[:, :64, None]

    paths = [f"{root}/sounds/{'ab'[n % 2]}/{n}.wav" for n in range(COUNT)]
    sounds = tf.data.Dataset.from_tensor_slices(paths).map(read, AUTO)
    data = tf.data.Dataset.zip((sounds, tf.data.Dataset.from_tensor_slices(arrays()[1])))
    data = (data.shuffle(64, seed=43) if random else data).batch(BATCH)
    return data.map(lambda x, y: (add_noise(x), y)).map(lambda x, y: (spectrum(x), y))


@pipeline
def spectrograms_in_padded_batches(root, random):
    def encode(path, label):
        sound = tf.squeeze(tf.audio.decode_wav(tf.io.read_file(path), 1)[0], -1)
        found = tf.abs(tf.signal.stft(sound, frame_length=32, frame_step=16)) ** 0.5
        mean, deviation = tf.reduce_mean(found, 1, True), tf.math.reduce_std(found, 1, True)
        return (found - mean) / (deviation + 1e-10), label

    paths = [f"{root}/sounds/{'ab'[n % 2]}/{n}.wav" for n in range(COUNT)]
    data = tf.data.Dataset.from_tensor_slices((paths, arrays()[1]))
    return data.map(encode, AUTO).padded_batch(BATCH).prefetch(AUTO)


@pipeline
def csv_with_lookups(root, random):
    lookup = layers.StringLookup(vocabulary=WORDS[:4], num_oov_indices=0)

    def process(features, label):
        features["job"] = lookup(features["job"])
        return dict(features), label

    return tf.data.experimental.make_csv_dataset(
        f"{root}/table.csv", BATCH, label_name="label", num_epochs=1, shuffle=random
    ).map(process)


@pipeline
def table_with_a_feature_space(root, random):
    table = np.genfromtxt(root / "table.csv", None, delimiter=",", names=True, encoding="utf8")
    columns = {name: table[name].tolist() for name in ("age", "rate", "job")}
    data = tf.data.Dataset.from_tensor_slices((columns, table["label"]))
    data = (data.shuffle(COUNT) if random else data).batch(BATCH)
    space = keras.utils.FeatureSpace(
        {"age": "float_discretized", "rate": "float_normalized", "job": "string_categorical"},
        crosses=[("age", "job")],
        crossing_dim=8,
        num_discretization_bins=4,
    )
    space.adapt(data.map(lambda x, _: x))
    return data.map(lambda x, y: (space(x), y), AUTO).prefetch(AUTO)


@pipeline
def weather_windows(root, random):
    series = np.random.default_rng(2).random((COUNT + 8, 2))
    return keras.utils.timeseries_dataset_from_array(
        series[:-2], series[8:, :1], 4, sampling_rate=2, batch_size=BATCH, shuffle=random, seed=1
    )
