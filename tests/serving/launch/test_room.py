"""Replicas that can't be placed are refused with settings that work, without a cluster."""

import re

import pytest
import yaml

from rlserve.config import ServeConfig, parse
from rlserve.errors import ConfigError
from rlserve.serving.app import read_model
from rlserve.serving.launch.placement import placement
from rlserve.serving.launch.room import check_room

TWO = {"parallel": {"weights": 2}}
JUDGE = {"rewards": {"judge": {"spec": "color:red", "gpus": 1}}}


def config_of(settings):
    return parse(ServeConfig, {"model": "toy"} | settings)


def advised(error):
    """Each way out that the error names, as settings."""
    ways = str(error).rpartition(": set ")[2].split(", or ")
    return [{k: yaml.safe_load(v) for k, v in re.findall(r"(\w+) to (\{.*?\}|\d+)", way)} for way in ways]


@pytest.mark.parametrize(
    ("settings", "gpus", "cause", "first_way"),
    [
        (
            TWO | {"replicas": 3},
            [4],
            "3 replicas of 2 ranks need 6 GPU (2 each), and the cluster has 4",
            {"replicas": 2},
        ),
        (TWO | {"replicas": 3}, [3, 3], "2 GPU each on one node, and the nodes have room for 2", {"replicas": 2}),
        (TWO | JUDGE | {"replicas": 2}, [4], "the rewards' replicas need 1 more", {"replicas": 1}),
        ({"parallel": {"weights": 4}}, [3, 3], "1 replica of 4 ranks needs", {"parallel": {"weights": 3}}),
        ({"parallel": {"sequence": 4}, "replicas": 2}, [3], "8 GPU", {"replicas": 1, "parallel": {"sequence": 2}}),
        (TWO | {"replicas": 0, "max_replicas": 2}, [1], "needs 2 GPU", {"parallel": {"weights": 1}}),
        (TWO | {"cpus_per_replica": 9}, [2], "needs 18 CPU, and the cluster has 8", {"cpus_per_replica": 0}),
        (TWO, [0], "needs 2 GPU, and the cluster has 0", {"gpus_per_replica": 0}),
    ],
)
def test_too_little_room_is_refused_with_settings_that_fit(settings, gpus, cause, first_way):
    settings, nodes = settings | {"gpus_per_replica": 1}, [{"CPU": 8, "GPU": count} for count in gpus]
    with pytest.raises(ConfigError, match=re.escape(cause)) as refusal:
        check_room(config_of(settings), nodes)
    assert advised(refusal.value)[0] == first_way
    for way in advised(refusal.value):
        check_room(config_of(settings | way), nodes)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"gpus_per_replica": 2}, "set it to 1, and parallel to {weights: 2}"),
        (TWO | {"gpus_per_replica": 0.5}, "a GPU of its own: set gpus_per_replica to 1"),
        (TWO | {"devices": ["0a/0", "0b/0"]}, "names 1 on each"),
        (TWO | {"devices": ["0a/0", "0a/1", "0a/2"]}, "set parallel to {weights: 3}"),
        (TWO | {"devices": ["0a/0", "0a/1", "0b/0", "0b/1"]}, "set replicas to 2"),
        (TWO | {"devices": ["0a/0", "0a/0"]}, "gives one replica 0, 0"),
        (TWO | {"devices": ["0a/0", "0a/cpu"]}, "gives one replica 0, cpu"),
        ({"devices": ["0a/0", "0a/1", "0b/0"], "replicas": 3}, "equally many"),
    ],
)
def test_devices_that_dont_suit_the_ranks_are_refused(settings, words):
    with pytest.raises(ConfigError, match=re.escape(words)):
        config_of(settings)


def test_each_rank_has_a_bundle_and_custom_resources_count_once():
    wanted = placement(config_of(TWO | {"gpus_per_replica": 1, "cpus_per_replica": 0, "worker_resources": {"pool": 1}}))
    assert wanted["placement_group_bundles"] == [{"GPU": 1, "pool": 1}, {"GPU": 1}]


def test_a_model_without_a_plan_is_refused_before_ray_starts(sd3):
    with pytest.raises(ConfigError, match="no plan"):
        read_model(config_of({"model": str(sd3), "parallel": {"sequence": 2}}))
