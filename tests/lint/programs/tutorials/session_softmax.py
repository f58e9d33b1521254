"""After TensorFlow 1's "MNIST for ML beginners"."""

import tensorflow.compat.v1 as tf
from tensorflow.examples.tutorials.mnist import input_data

tf.disable_v2_behavior()
mnist = input_data.read_data_sets("MNIST_data/", one_hot=True)
x, wanted = tf.placeholder(tf.float32, [None, 784]), tf.placeholder(tf.float32, [None, 10])
logits = tf.matmul(x, tf.Variable(tf.zeros([784, 10]))) + tf.Variable(tf.zeros([10]))
loss = tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits_v2(labels=wanted, logits=logits))
step = tf.train.GradientDescentOptimizer(0.5).minimize(loss)
accuracy = tf.reduce_mean(tf.cast(tf.equal(tf.argmax(logits, 1), tf.argmax(wanted, 1)), tf.float32))
with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    for _ in range(1000):
        images, labels = mnist.train.next_batch(100)
        session.run(step, feed_dict={x: images, wanted: labels})
    print(session.run(accuracy, feed_dict={x: mnist.test.images, wanted: mnist.test.labels}))
