# trainport submit examples/char_lm/job.yaml --bundle examples/char_lm --watch
model: {class: "model:CharModel"}
dataset: {class: "sums:Sums", args: {rows: 1000}}
loss: {class: "model:bits_per_character"}
optimizer: {name: adamw, lr: 0.005}
max_grad_norm: 1
batch_size: 50
epochs: 3
parallel: ddp
