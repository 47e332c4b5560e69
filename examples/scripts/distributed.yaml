script:
  code_file: distributed.py
  args: [--epochs, 10]
parallel: ddp
