"""The faults that only a run on S3 has. Each strikes while a file is on its way."""

import threading
import time

from tests.chaos.faults import fault

_AIM_SECONDS = 1


@fault(weight=3)
def kill_bucket(lab, random):
    if hit := _catch_upload(lab, lab.seaweed.kill):
        time.sleep(random.uniform(0.2, 3))
        lab.seaweed.start()
    return hit


@fault(weight=6)
def cut_buckets_connections(lab, random):
    return _catch_upload(lab, lab.bucket_proxy.cut)


@fault(weight=6)
def lose_replies_of_bucket(lab, random):
    return _catch_upload(lab, lambda: lab.bucket_proxy.lose_replies(random.randint(1, 3)))


BUCKET_FAULTS = (kill_bucket, cut_buckets_connections, lose_replies_of_bucket)


def _catch_upload(lab, strike):
    """The proxy holds a PUT back until the blow has been struck."""
    caught, struck = threading.Event(), threading.Event()

    def watch(chunk):
        if chunk.startswith(b"PUT "):
            caught.set()
            struck.wait()
        return chunk

    calm, lab.bucket_proxy.watch = lab.bucket_proxy.watch, watch
    try:
        if hit := caught.wait(_AIM_SECONDS):
            strike()
        return hit
    finally:
        lab.bucket_proxy.watch = calm
        struck.set()
