# trainport sweep examples/sweep_fashion_mnist.yaml --watch
# 16 random MLPs. All train 1 epoch, the best third 3, and the best third of those all 9.
job:
  name: fashion-mnist-search
  model: mlp
  dataset: fashion_mnist
  epochs: 9
  batch_size: 256
  optimizer: adamw
parameters:
  optimizer.lr: {min: 1e-4, max: 3e-2, log: true}
  model.hidden: [[32], [64], [128], [128, 64]]
  model.dropout: {min: 0, max: 0.5}
metric: val_accuracy
trials: 16
halving: true
