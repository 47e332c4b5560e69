# trainport compare examples/compare_fashion_mnist.yaml
# One device, then DP and DDP on all of a worker's devices. The first epoch is not timed.
name: fashion-mnist-scaling
model: small_cnn
dataset: fashion_mnist
epochs: 3
batch_size: 128
optimizer:
  name: adamw
  lr: 1e-3
seed: 0
