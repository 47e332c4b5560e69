# trainport submit examples/custom_model/job.yaml --watch
model:
  code_file: net.py
  class: ResidualNet
  args: {width: 32}
dataset: {name: synthetic, samples: 2000, features: 20, classes: 4, validation: 0.2}
optimizer: {name: adamw, lr: 0.003}
epochs: 5
parallel: ddp
