"""No crash, no wrong number and no lost checkpoint, whatever happens to processes and files."""

from processes import finish, start


def survive(kind, count, folder):
    report = finish(start("faults.py", kind, count, folder), timeout=3600)
    assert (report["problems"], report["steps"]) == ([], 12), report["stderr"][-3000:]
    print(f"{count} {kind}: {report['sources']}")
    return report["sources"]


def test_kills_at_random_moments(tmp_path, thorough):
    assert survive("kills", 100 if thorough else 5, tmp_path)


def test_random_corruptions(tmp_path, thorough):
    assert survive("corruptions", 200 if thorough else 6, tmp_path)["compiled"] > 2


def test_processes_that_miss_together_on_one_cache_compile_once(tmp_path, thorough):
    count = 8 if thorough else 3
    assert survive("crowd", count, tmp_path) == {"compiled": 1, "disk": count - 1}
