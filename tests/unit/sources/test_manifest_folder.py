"""Following a real folder."""

import errno
import os
import shutil
import threading
from contextlib import ExitStack

import pytest

from control.sources.manifests import folder, notifier
from control.sources.manifests.source import ManifestSource
from dataplane.errors import DataplaneError
from dataplane.limits import Limits
from tests.harness.sources.recorder import eventually, recording


def service(name, port=80):
    spec = f"{{clusterIP: 10.96.0.80, ports: [{{port: {port}}}]}}"
    return f"---\napiVersion: v1\nkind: Service\nmetadata: {{name: {name}}}\nspec: {spec}\n"


@pytest.fixture
def root(tmp_path):
    (tmp_path / "manifests").mkdir()
    return tmp_path / "manifests"


@pytest.fixture
def follow(root):
    """Periodic scans are off, so that they cannot hide a missed notification."""

    def start(wait=True, rescan=3600, state_file=None):
        seen = sources.enter_context(recording(ManifestSource(root, Limits(), rescan, state_file)))
        if wait:
            eventually(lambda: seen.deliveries and len(seen.objects) == len(seen.deliveries[0]))
        return seen

    with ExitStack() as sources:
        yield start


def names(objects):
    return sorted(key.name for key in objects)


def nothing_was_removed(seen):
    return all(item is not None for each in seen.deliveries for item in each.values())


def catch_up(seen, root):
    """Everything done so far has been seen once a later file has."""
    name = f"marker-{len(seen.deliveries)}"
    (root / f"{name}.yaml").write_text(service(name))
    eventually(lambda: seen.service(name))


def project(root, version, files):
    """Update a mounted ConfigMap in the kubelet's steps."""
    old = (root / "..data").resolve() if (root / "..data").exists() else None
    (root / version).mkdir()
    for name, text in files.items():
        (root / version / name).write_text(text)
    (root / "..data_tmp").symlink_to(version)
    (root / "..data_tmp").rename(root / "..data")
    for link in list(root.glob("*.yaml")):
        if link.name not in files:
            link.unlink()
    for name in files:
        if not (root / name).is_symlink():
            (root / name).symlink_to(f"..data/{name}")
    if old:
        shutil.rmtree(old)


def test_an_empty_folder_is_delivered(follow):
    assert follow().deliveries == [{}]


def test_a_file_that_was_emptied_holds_the_next_agent_back_and_a_placeholder_does_not(root, follow):
    state_file = root.parent / "state_file.json"
    (root / "a.yaml").write_text(service("a"))
    (root / "placeholder.yaml").touch()
    with recording(ManifestSource(root, Limits(), state_file=state_file)) as first:
        eventually(lambda: first.service("a"))
    (root / "a.yaml").write_text("")
    seen = follow(wait=False, state_file=state_file)
    assert "a.yaml is mended or removed" in seen.problem("nothing is applied")
    assert seen.deliveries == []
    (root / "a.yaml").unlink()
    eventually(lambda: seen.deliveries == [{}])


def test_a_missing_folder_names_the_flag(tmp_path):
    with pytest.raises(DataplaneError, match=r"^--manifests .*absent: No such file"):
        ManifestSource(tmp_path / "absent", Limits())


def test_finds_subfolders_and_ignores_leftovers(root, follow):
    for name in ("a.yaml", "sub/deeper/b.YML"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(service((root / name).stem))
    (root / ".git").mkdir()
    for name in ("a.yaml~", ".a.yaml.swp", "#a.yaml#", "a.yaml.orig", "._a.yaml", "README.md", ".git/x.yaml"):
        (root / name).write_text("[broken")
    (root / ".#a.yaml").symlink_to("user@host.123")
    (root / "sub/loop").symlink_to(root)
    (root / "self").symlink_to("self")
    (root / "placeholder.yaml").touch()
    seen = follow()
    assert names(seen.objects) == ["a", "b"]
    assert seen.source.problems() == []


def test_follows_files_and_folders_and_delivers_only_differences(root, follow):
    seen = follow()
    (root / "new").mkdir()
    (root / "new/a.yaml").write_text(service("a") + service("b"))
    eventually(lambda: seen.service("b"))
    (root / "new/a.yaml").write_text(service("a", 81) + service("b"))
    eventually(lambda: seen.port_of("a") == 81)
    assert names(seen.deliveries[-1]) == ["a"]
    shutil.rmtree(root / "new")
    eventually(lambda: not seen.objects)


def test_only_changed_files_are_parsed_again(root, follow, monkeypatch):
    parsed, parse = [], folder.parse
    for name in "ab":
        (root / f"{name}.yaml").write_text(service(name))
    seen = follow()
    monkeypatch.setattr(folder, "parse", lambda path, *rest: parsed.append(path) or parse(path, *rest))
    (root / "a.yaml").touch()
    (root / "b.yaml").write_text(service("b", 81))
    eventually(lambda: seen.port_of("b") == 81)
    assert set(parsed) == {str(root / "b.yaml")}


def test_renaming_a_file_delivers_nothing(root, follow):
    (root / "a.yaml").write_text(service("a"))
    seen = follow()
    (root / "a.yaml").rename(root / "b.yaml")
    catch_up(seen, root)
    assert sum("a" in names(each) for each in seen.deliveries) == 1


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a: b\n c: d", "a.yaml: line 2: mapping values are not allowed"),
        ("", "a.yaml: it is empty"),
        ("error: You must be logged in", "holds no Kubernetes object"),
        (service("a", "http"), "a.yaml: line 2: Service default/a: Expected `int`"),
    ],
)
def test_what_a_broken_file_last_said_stays(root, follow, caplog, text, cause):
    (root / "a.yaml").write_text(service("a"))
    seen = follow()
    (root / "a.yaml").write_text(text)
    problem = seen.problem(cause)
    catch_up(seen, root)
    assert seen.port_of("a") == 80
    assert caplog.messages.count(problem) == 1
    (root / "a.yaml").write_text(service("a", 81))
    eventually(lambda: seen.port_of("a") == 81)
    assert seen.source.problems() == []


def test_commenting_everything_out_removes_it(root, follow):
    (root / "a.yaml").write_text(service("a"))
    seen = follow()
    (root / "a.yaml").write_text("".join(f"# {line}\n" for line in service("a").splitlines()))
    eventually(lambda: not seen.objects)
    assert seen.source.problems() == []


def test_a_file_is_not_read_until_its_writer_closes_it(root, follow):
    (root / "a.yaml").write_text(service("a") + service("b"))
    seen = follow()
    with (root / "a.yaml").open("w") as file:
        file.write(service("a", 81))
        file.flush()
        catch_up(seen, root)
        assert seen.port_of("a") == 80
        file.write(service("b"))
    eventually(lambda: seen.port_of("a") == 81)
    assert nothing_was_removed(seen)


@pytest.mark.parametrize(
    "mend", [lambda path: path.write_text(service("a")), os.unlink], ids=["mend", "remove"]
)
def test_a_file_broken_at_the_start_holds_back_the_first_delivery(root, follow, caplog, mend):
    (root / "a.yaml").write_text("[broken")
    (root / "b.yaml").write_text(service("b"))
    seen = follow(wait=False)
    problem = seen.problem(f"nothing is applied until {root}/a.yaml is mended")
    eventually(lambda: problem in caplog.messages)
    assert seen.deliveries == []
    mend(root / "a.yaml")
    first = eventually(lambda: seen.deliveries)[0]
    assert names(first) == sorted(path.stem for path in root.iterdir())
    assert seen.source.problems() == []


def test_a_bad_object_at_the_start_holds_back_nothing_else(root, follow):
    (root / "a.yaml").write_text(service("a", 0) + service("b"))
    seen = follow()
    assert names(seen.objects) == ["b"]
    seen.problem("Service default/a")


def test_the_same_object_in_two_files(root, follow):
    for name, port in (("a", 81), ("b", 82), ("c", 82)):
        (root / f"{name}.yaml").write_text(service("web", port))
    seen = follow()
    assert seen.port_of("web") == 82
    assert seen.source.problems() == [
        f"{root}/a.yaml: Service default/web is also defined in {root}/c.yaml, which wins"
    ]
    (root / "b.yaml").unlink()
    (root / "c.yaml").unlink()
    eventually(lambda: seen.port_of("web") == 81)
    assert nothing_was_removed(seen)
    assert seen.source.problems() == []


def test_a_mounted_config_map_changes_in_one_step(root, follow):
    project(root, "..2026_1", {"a.yaml": service("a") + service("moved"), "b.yaml": service("b")})
    seen = follow()
    project(root, "..2026_2", {"a.yaml": service("a", 81), "c.yaml": service("moved") + service("c")})
    eventually(lambda: seen.port_of("a") == 81)
    assert [names(each) for each in seen.deliveries] == [["a", "b", "moved"], ["a", "b", "c"]]
    assert names(seen.objects) == ["a", "c", "moved"]
    assert seen.source.problems() == []


def test_the_folder_may_be_a_link_that_is_swapped(root, follow, tmp_path):
    for port in (81, 82):
        (tmp_path / f"v{port}").mkdir()
        (tmp_path / f"v{port}/a.yaml").write_text(service("a", port))
    root.rmdir()
    root.symlink_to("v81")
    seen = follow()
    (tmp_path / "next").symlink_to("v82")
    (tmp_path / "next").rename(root)
    eventually(lambda: seen.port_of("a") == 82)
    assert nothing_was_removed(seen)


def test_a_link_s_target_is_followed(root, follow, tmp_path):
    (tmp_path / "elsewhere.yaml").write_text(service("a"))
    (root / "a.yaml").symlink_to(tmp_path / "elsewhere.yaml")
    seen = follow()
    (tmp_path / "elsewhere.yaml").write_text(service("a", 81))
    eventually(lambda: seen.port_of("a") == 81)
    (tmp_path / "elsewhere.yaml").unlink()
    seen.problem("a.yaml: cannot read it: No such file or directory; what it last said stays in force")


def test_a_vanished_folder_removes_nothing(root, follow, tmp_path):
    (root / "a.yaml").write_text(service("a"))
    seen = follow()
    root.rename(tmp_path / "away")
    seen.problem("cannot read the folder: No such file")
    (tmp_path / "away").rename(root)
    catch_up(seen, root)
    assert nothing_was_removed(seen)
    assert seen.source.problems() == []


def test_what_cannot_be_a_manifest_is_refused_unread(root, follow):
    os.mkfifo(root / "pipe.yaml")
    with (root / "huge\x1b[2J.yaml").open("w") as file:
        file.truncate(1 << 36)
    seen = follow(wait=False)
    seen.problem("pipe.yaml: not a regular file")
    seen.problem(r"huge\x1b[2J.yaml: larger than 64 MiB")


def test_without_inotify_it_says_so_and_scans(root, follow, monkeypatch):
    def exhausted():
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    monkeypatch.setattr(notifier, "INotify", exhausted)
    seen = follow(rescan=0.01)
    seen.problem("inotify: Too many open files")
    catch_up(seen, root)


def test_stop_ends_the_thread(follow):
    before = set(threading.enumerate())
    seen = follow()
    (thread,) = set(threading.enumerate()) - before
    seen.source.stop()
    eventually(lambda: not thread.is_alive())
