script:
  code_file: data_parallel.py
  args: [--epochs, 10]
parallel: dp
