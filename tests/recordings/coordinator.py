"""Prints what `watch` says of a model on parameter servers, which run in this process."""

import tensorflow as tf
from start_cluster import free_addresses

import slotviz

worker, server = free_addresses(2)
cluster = tf.train.ClusterSpec({"worker": [worker], "ps": [server]})
servers = [tf.distribute.Server(cluster, job, 0, "grpc") for job in ("worker", "ps")]
resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(cluster, rpc_layer="grpc")
shards = tf.distribute.experimental.partitioners.FixedShardsPartitioner(2)
strategy = tf.distribute.ParameterServerStrategy(resolver, shards)
with strategy.scope():
    model = tf.keras.Sequential([tf.keras.Input((4,)), tf.keras.layers.Dense(2)])
    model.compile("adam", "mse")
    module = tf.Module()
    module.scale = tf.Variable(1.0)
for watched in ((model,), (module, tf.keras.optimizers.SGD())):
    try:
        slotviz.watch(*watched)
    except slotviz.SlotvizError as error:
        print(error)
