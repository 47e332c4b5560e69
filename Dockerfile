# One image for the service and the worker. PyTorch's wheels bring their own CUDA libraries.
FROM python:3.11-slim

# tini reaps orphans and passes signals on. torch.compile needs g++.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ tini \
    && rm -rf /var/lib/apt/lists/*

ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore PYTHONUNBUFFERED=1

# The dependencies first, so that a change to the code does not fetch PyTorch again.
WORKDIR /src
COPY pyproject.toml ./
ARG EXTRAS="huggingface llm mlflow onnx postgres s3 tensorboard timm"
RUN python -c "import sys, tomllib; project = tomllib.load(open('pyproject.toml', 'rb'))['project']; print(*project['dependencies'], *(each for extra in sys.argv[1:] for each in project['optional-dependencies'][extra] if not each.startswith('trainport[')), sep='\n')" $EXTRAS > requirements.txt \
    && pip install -r requirements.txt
COPY . .
RUN pip install --no-deps .

RUN useradd --create-home --uid 1000 trainport && install -d -o trainport -g trainport /data /keys
USER 1000
WORKDIR /home/trainport
ENV TRAINPORT_DATA_DIR=/data
# Downloaded weights and compiled kernels outlive the container.
ENV XDG_CACHE_HOME=/data/.cache TRITON_HOME=/data/.cache CUDA_CACHE_PATH=/data/.cache/cuda
VOLUME /data

ENTRYPOINT ["tini", "--"]
CMD ["trainport", "up"]
