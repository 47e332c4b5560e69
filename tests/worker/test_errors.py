"""The words are those in the libraries that come with torch."""

import pytest

from trainport_worker.runtime.errors import is_disk_full, is_out_of_memory


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("Last error:\nCuda failure 2 'out of memory'", True),
        ("Last error:\nFailed to CUDA calloc async 608 bytes", True),
        ("Last error:\nFailed to CUDA malloc 4096 bytes", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR", False),
        ("unhandled cuda error (run with NCCL_DEBUG=INFO for details)", False),
    ],
)
def test_each_librarys_words_for_out_of_memory(words, expected):
    assert is_out_of_memory(RuntimeError(words)) == expected


def test_full_shared_memory_is_no_full_disk():
    assert is_disk_full(RuntimeError("I/O error: No space left on device (os error 28)"))
    assert not is_disk_full(
        RuntimeError("unable to write to file </torch_1_2>: No space left on device")
    )
