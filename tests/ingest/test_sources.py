import os
import threading
import time
from datetime import UTC, date, datetime, timedelta
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from pydantic import TypeAdapter, ValidationError

from nightgate.core.errors import ExportReadError, Fault, UsageError
from nightgate.ingest.sources import polling, retries
from nightgate.ingest.sources.filesystems import LocalFileSystem
from nightgate.ingest.sources.locations import (
    SourceLocation,
    SourceOptions,
    copy_files,
    describe_location,
    fetch_export,
    list_export_dates,
)

LOAD_DATE = date(2026, 1, 10)


@pytest.fixture
def base(tmp_path):
    return tmp_path / "a [*] directory"


@pytest.fixture
def write_file(base):
    def write_file(name, text="id\n", age=60):
        (path := base / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        os.utime(path, (time.time() - age,) * 2)
        return path

    return write_file


@pytest.fixture
def fetch_files(base, tmp_path, monkeypatch):
    monkeypatch.setattr(retries, "RETRY_DELAYS_SECONDS", (0, 0))

    def fetch_files(pattern, until=None, copy=True, **settings):
        into = tmp_path / "in"
        source = SourceOptions(**{"settle": "0s"} | settings)
        return fetch_export(
            pattern, source, LOAD_DATE, base=base, into=into, until=until, copy=copy
        )

    return fetch_files


def test_fetch_treats_only_asterisk_as_wildcard(write_file, fetch_files):
    expected = write_file("o[1]_01-10-2026.csv")
    write_file("o1_01-10-2026.csv")
    assert fetch_files("o[1]_{date:%m-%d-%Y}*", copy=False) == [expected]
    assert fetch_files("p_{date}.csv") == fetch_files("nowhere/*.csv") == []


def test_fetch_copy_names_are_unique_and_sorted(write_file, fetch_files):
    for name in ("b/a.csv", "a/z.csv", "a/a.csv", "a/_SUCCESS", "a/.a.csv.crc"):
        write_file(f"2026-01-10/{name}", name)
    copies = fetch_files("{date}/*/*")
    assert [copy.read_text() for copy in sorted(copies)] == ["a/a.csv", "a/z.csv", "b/a.csv"]
    assert copies == sorted(copies)


def test_fetch_growing_file_waits_for_settle(write_file, fetch_files, monkeypatch):
    write_file("a.csv", "1", age=0)
    contents, sleep = iter(["12", "123"]), time.sleep

    def append_or_sleep(seconds):
        if text := next(contents, None):
            write_file("a.csv", text, age=0)
        else:
            sleep(seconds)

    monkeypatch.setattr(time, "sleep", append_or_sleep)
    assert fetch_files("a.csv", settle="0.3s")[0].read_text() == "123"


def test_fetch_retries_after_change_during_copy(write_file, fetch_files, monkeypatch):
    write_file("a.csv", "old")
    copy = LocalFileSystem.copy

    def copy_then_change(*arguments):
        copy(*arguments)
        monkeypatch.setattr(LocalFileSystem, "copy", copy)
        write_file("a.csv", "newer")

    monkeypatch.setattr(LocalFileSystem, "copy", copy_then_change)
    assert fetch_files("a.csv")[0].read_text() == "newer"


def test_fetch_settle_timeout_raises_fault(write_file, fetch_files, monkeypatch):
    write_file("a.csv", age=0)
    monkeypatch.setattr(polling, "MAX_SETTLE_INTERVALS", 0)
    monkeypatch.setattr(time, "sleep", lambda _: write_file("a.csv", age=0))
    with pytest.raises(Fault, match="still being written"):
        fetch_files("a.csv", settle="5s")


def test_fetch_future_mtime_waits_one_settle_interval(write_file, fetch_files):
    write_file("a.csv", age=-3600)
    assert len(fetch_files("a.csv", settle="0.05s")) == 1


@pytest.mark.parametrize("marker", ["{date}.done", "in/{date}.done"])
def test_fetch_requires_marker(write_file, fetch_files, marker):
    write_file("in/2026-01-10.csv", age=1)
    assert fetch_files("in/{date}*", marker=marker) == []
    write_file("in/2026-01-10.done", age=0)
    assert [file.name for file in fetch_files("in/{date}*", marker=marker, settle="1h")] == [
        "2026-01-10.csv"
    ]


def test_marker_older_than_files_is_absent(write_file, fetch_files):
    write_file("_SUCCESS", age=86400)
    write_file("a.csv")
    assert fetch_files("a.csv", marker="_SUCCESS") == []


def test_marker_inside_directory_export_is_found(write_file, fetch_files):
    write_file("2026-01-10/region=EU/a.csv")
    write_file("2026-01-10/done", age=0)
    assert [file.name for file in fetch_files("{date}", marker="done")] == ["a.csv"]


@pytest.mark.parametrize("marker", [None, "_SUCCESS"])
def test_settle_waits_for_parts_with_preserved_mtime(write_file, fetch_files, monkeypatch, marker):
    write_file("_SUCCESS", age=30)
    time.sleep(0.02)  # longer than the granularity of ctime
    write_file("part-0.csv")
    pending_names, sleep = ["part-2.csv", "part-1.csv"], time.sleep
    monkeypatch.setattr(
        time,
        "sleep",
        lambda seconds: write_file(pending_names.pop()) if pending_names else sleep(seconds),
    )
    assert len(fetch_files("part-*.csv", settle="0.5s", marker=marker)) == 3


def test_settle_does_not_wait_for_old_file(write_file, fetch_files, monkeypatch):
    write_file("a.csv")
    time.sleep(0.06)
    monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("slept"))
    assert len(fetch_files("a.csv", settle="0.05s")) == 1


@pytest.mark.parametrize("pattern", ["dt={date}", "dt={date}/", "dt={date}/*", "dt={date}*"])
def test_directory_includes_partitions_and_rejects_other_subdirectories(
    write_file, fetch_files, pattern
):
    names = ["_shard=1/a.csv", "b.csv", "region=EU/hour=1/a.csv", "region=US/a.csv"]
    for name in [*names, "_temporary/0/a.csv", "logs/job.log", "region=US/_SUCCESS"]:
        write_file(f"dt=2026-01-10/{name}", name)
    assert [file.read_text() for file in fetch_files(pattern)] == names
    write_file("dt=2026-01-10/region=US/late/a.csv")
    with pytest.raises(ExportReadError, match="subdirectory `late`"):
        fetch_files(pattern)


def test_directory_with_delta_log_is_unreadable(write_file, fetch_files):
    write_file("table/part-0.parquet")
    write_file("table/_delta_log/0.json")
    with pytest.raises(ExportReadError, match="Delta table"):
        fetch_files("table")


@pytest.mark.parametrize(
    "names", [("a_0315.csv", "a_0915.csv"), ("a_v9.csv", "a_v10.csv"), ("a.csv", "a-2.csv")]
)
def test_multiple_files_latest_takes_last_name(write_file, fetch_files, names):
    for name in names:
        write_file(name)
    assert [file.name for file in fetch_files("a*", multiple_files="latest")] == [names[1]]


def test_fetch_polls_until_deadline(write_file, fetch_files):
    assert fetch_files("a.csv", until=datetime.now(UTC) + timedelta(seconds=0.05)) == []
    threading.Timer(0.1, write_file, ["a.csv"]).start()
    assert (
        len(fetch_files("a.csv", until=datetime.now(UTC) + timedelta(minutes=1), settle="0.1s"))
        == 1
    )


@pytest.mark.parametrize("failures", [2, 3])
def test_fetch_io_error_is_retried_then_raised(write_file, fetch_files, monkeypatch, failures):
    write_file("a.csv")
    list_names, errors = LocalFileSystem.list_names, [OSError(5, "Input/output error")] * failures

    def list_names_or_fail(*arguments):
        if errors:
            raise errors.pop()
        return list_names(*arguments)

    monkeypatch.setattr(LocalFileSystem, "list_names", list_names_or_fail)
    if failures == 2:
        assert len(fetch_files("*.csv")) == 1
    else:
        with pytest.raises(Fault, match="Input/output error"):
            fetch_files("*.csv")


def test_fetch_over_http_only_404_is_missing_export(write_file, fetch_files, base, closed_port):
    pytest.importorskip("aiohttp")
    write_file("a.csv", "id\n7\n")
    handler = partial(SimpleHTTPRequestHandler, directory=base)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        [copy] = fetch_files(f"{url}/a.csv?token=secret", settle="0s")
        assert (copy.name, copy.read_text(), fetch_files(f"{url}/b.csv")) == (
            "a.csv",
            "id\n7\n",
            [],
        )
        server.shutdown()
    with pytest.raises(Fault) as raised:
        fetch_files(f"http://127.0.0.1:{closed_port}/a.csv?token=secret")
    assert "secret" not in str(raised.value)


def test_copy_files_treats_paths_literally(write_file, base, tmp_path):
    files = [write_file("z[1].csv", "z"), write_file("a.csv", "a")]
    assert [copy.read_text() for copy in sorted(copy_files(files, tmp_path / "in"))] == ["z", "a"]
    with pytest.raises(UsageError, match="There is no file"):
        copy_files([base / "*.csv"], tmp_path / "in")


@pytest.mark.parametrize(
    ("pattern", "name"),
    [
        ("o_{date}.csv", "o_2026-01-10.csv"),
        ("./{date:%Y}/{date:%Y%m%d}/part-*.csv", "2026/20260110/part-1.csv"),
        ("{date:%-d %b %y}.csv", "10 Jan 26.csv"),
        ("in/{date}", "in/2026-01-10/a.csv"),
        ("in/{date}/", "in/2026-01-10/a.csv"),
    ],
)
def test_list_export_dates_matches_pattern(write_file, base, pattern, name):
    for path in (name, "o_2026-13-01.csv", "o_a-b-c.csv", "2025/20260111/part-1.csv"):
        write_file(path)
    assert list_export_dates(pattern, SourceOptions(), base) == [LOAD_DATE]


@pytest.mark.parametrize("pattern", ["{dat}.csv", "{date", "{date:YYYY}", "{date:%Q}", "**/a", " "])
def test_source_location_rejects_invalid_pattern(pattern):
    with pytest.raises(ValidationError):
        TypeAdapter(SourceLocation).validate_python(pattern)


def test_describe_location_redacts_credentials():
    assert (
        describe_location("sftp://ann:p@ss@host/{date}.csv?token=x", LOAD_DATE)
        == "sftp://host/2026-01-10.csv"
    )


def test_storage_options_are_coerced():
    options = {"anon": "false", "key": "007", "config_kwargs": {"read_timeout": "5"}}
    coerced = SourceOptions(storage_options=options).storage_options
    assert coerced == {"anon": False, "key": "007", "config_kwargs": {"read_timeout": 5}}
