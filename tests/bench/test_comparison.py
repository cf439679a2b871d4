import json

from kvchat.bench.comparison import Timing, table
from kvchat.bench.peers import Server
from support.commands import invoke


def cells(lines, peer):
    rows = (line.strip("| ").split(" | ") for line in lines)
    return [row[1:] for row in rows if row[0] == peer]


def test_a_ratio_is_of_medians_and_the_mean_is_geometric():
    seconds = {
        ("ours", "a"): [1, 2, 90],
        ("ours", "b"): [1],
        ("theirs", "a"): [4],
        ("theirs", "b"): [8],
    }
    timings = [
        Timing(Server(peer, ()), workload, time, 10, 20, time * 2**20)
        for (peer, workload), times in seconds.items()
        for time in times
    ]
    assert cells(list(table(timings)), "theirs") == [
        ["4.00 (2.00)", "8.00 (8.00)", "4.00", "8"],
        ["10 + 20", "10 + 20"],
    ]


def test_each_variant_plays_the_workload_from_an_empty_cache(tiny, tmp_path):
    scenario = {"settings": {"min_tokens": 4, "max_tokens": 4}, "turns": ["One", "Two"]}
    (tmp_path / "talk.json").write_text(json.dumps(scenario), encoding="utf-8")
    done = invoke("bench-peers", tmp_path, "-m", tiny(), "--also", "cache=false", "--rounds", 1)
    counts = {
        peer: [int(count) for count in cells(done.stdout.splitlines(), peer)[1][0].split(" + ")]
        for peer in ("kvchat", "kvchat cache=false")
    }
    (warm, written), (cold, _) = counts.values()
    assert written == 8
    assert 0 < warm < cold
