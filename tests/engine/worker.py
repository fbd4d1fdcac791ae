"""One of the two workers of `test_distribute`. It prints what it found as JSON."""

import json
import os

import numpy as np
import tensorflow as tf

import tfinspect

index = json.loads(os.environ["TF_CONFIG"])["task"]["index"]
strategy = tf.distribute.MultiWorkerMirroredStrategy()
with strategy.scope():
    weight = tf.Variable([1.0, 1.0], name="weight", aggregation=tf.VariableAggregation.MEAN)


def replica_step(x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(tf.math.log(x) * weight))
    gradient = tape.gradient(loss, weight)
    gradient = tf.distribute.get_replica_context().all_reduce("SUM", gradient)
    weight.assign_sub(0.1 * gradient)


step = tfinspect.watch(tf.function(lambda x: strategy.run(replica_step, (x,))))
for number in range(12):
    batch = np.full((4, 2), 2.0, "float32")
    if (index, number) == (1, 5):
        batch[3, 0] = -1.0
    step(batch)
    if index == 1 and number == 2:  # Only this worker replays, and the other must not wait for it.
        assert step.run.steps[0].dumps
origin = step.run.origin
print(json.dumps([origin.step, origin.op_type, origin.rows, origin.message]))
