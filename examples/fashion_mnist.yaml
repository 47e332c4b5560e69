# A small CNN on two devices, validated after each epoch on the 10,000 test images.
name: fashion-mnist
model: small_cnn
dataset: fashion_mnist
epochs: 4
batch_size: 128
optimizer:
  name: adamw
  lr: 3e-3
schedule: one_cycle
parallel:
  strategy: ddp
  devices: 2
