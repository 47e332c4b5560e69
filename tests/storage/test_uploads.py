"""What the agent promises the ranks about the files of their checkpoint parts."""

import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock

from trainport.transfers import PIECE_BYTES
from trainport_worker.agent.replies import ServiceFull
from trainport_worker.agent.uploads import Uploads
from trainport_worker.runtime.messages import CheckpointWritten


class Scene:
    def __init__(self, folder):
        self.folder, self.stored, self.warnings, self.under_way = folder, [], [], 0
        self.is_full, self.is_open = False, asyncio.Event()
        outbox = SimpleNamespace(
            flush=lambda: asyncio.sleep(0), warn=lambda code, _: self.warnings.append(code)
        )
        self.uploads = Uploads(self, "assignment", outbox)

    async def upload(self, url, path, on_trouble, *, step, part, repeat, **_):
        self.under_way += 1
        await self.is_open.wait()
        if self.is_full:
            raise ServiceFull
        assert path.read_text() == f"{step}.{part}"
        self.stored.append((step, repeat, part))

    def write(self, step, repeat=0):
        paths = [self.folder / f"{step}-{part}" for part in range(2)]
        for part, path in enumerate(paths):
            path.write_text(f"{step}.{part}")
            self.uploads.offer(
                CheckpointWritten(path=path, epoch=0, step=step, repeat=repeat, part=part, parts=2)
            )
        return lambda: not any(path.exists() for path in paths)

    def play(self, story):
        async def run():
            async with asyncio.timeout(30), self.uploads.tasks:
                await story()
                assert await self.uploads.finish({}, give_up=lambda: False)

        asyncio.run(run())
        return sorted(self.stored)


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.001)


def test_parts_travel_side_by_side_and_a_step_written_again_is_told_apart(tmp_path):
    scene = Scene(tmp_path)

    async def story():
        are_gone = scene.write(5)
        await until(lambda: scene.under_way == 2)
        assert not are_gone()
        scene.is_open.set()
        await until(are_gone)
        scene.write(5, repeat=1)

    assert scene.play(story) == [(5, 0, 0), (5, 0, 1), (5, 1, 0), (5, 1, 1)]


def test_a_full_service_holds_up_no_rank_and_gets_the_newest_parts_at_the_end(tmp_path):
    scene = Scene(tmp_path)

    async def story():
        scene.is_full = True
        scene.is_open.set()
        for step in (1, 2):
            await until(scene.write(step))
        assert len(list(tmp_path.iterdir())) == 2
        scene.is_full = False

    assert scene.play(story) == [(2, 0, 0), (2, 0, 1)]
    assert set(scene.warnings) == {"disk_full"}


def test_an_end_does_not_wait_for_a_checkpoint_that_the_last_one_replaces(tmp_path):
    scene = Scene(tmp_path)

    async def story():
        scene.write(1)
        await until(lambda: scene.under_way == 2)
        scene.write(2)
        scene.uploads.skip_to_newest()
        scene.is_open.set()

    assert scene.play(story) == [(2, 0, 0), (2, 0, 1)]


def test_a_part_keeps_its_number_though_its_rank_left_out_the_one_before(tmp_path):
    scene, path = Scene(tmp_path), tmp_path / "part"

    async def story():
        scene.is_open.set()
        path.write_text("5.1")
        scene.uploads.offer(
            CheckpointWritten(path=path, epoch=0, step=5, repeat=1, part=1, parts=2)
        )

    assert scene.play(story) == [(5, 1, 1)]


def test_a_large_file_with_two_names_is_sent_once(tmp_path):
    first, second, other = paths = [tmp_path / name for name in "abc"]
    for path in (first, other):
        path.write_bytes(bytes(PIECE_BYTES + 1))
    second.hardlink_to(first)
    client = SimpleNamespace(upload=AsyncMock(return_value="hash"), post=AsyncMock())
    artifacts = {path.name: path for path in paths}
    assert asyncio.run(Uploads(client, "it", None).finish(artifacts, give_up=lambda: False))
    assert [call.args[1] for call in client.upload.await_args_list] == [other, second]
    client.post.assert_awaited_once_with("/v1/workers/assignments/it/artifacts/a?sha256=hash", b"")
