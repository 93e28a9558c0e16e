"""The sentences on the latents' cards."""

from types import SimpleNamespace

import numpy as np
import pytest
from conftest import new_agent

from acbvae_kit.rendering.state_renderer import StateRenderer
from acbvae_kit.report import latent_descriptions


def test_pixel_description_names_the_layer_and_the_motion():
    renderer = SimpleNamespace(agent=new_agent("BreakoutNoFrameskip-v4", hidden=16, channels=2))

    def describe(swept, i=2):
        return latent_descriptions.describe_pixels(renderer, swept, i)

    swept, diagonal = np.zeros((2, 9, 84, 84))
    assert not describe(swept).has_effect
    for k in range(9):
        swept[k, 78:80, 12 + 6 * k : 21 + 6 * k] = diagonal[k, 60 - 4 * k : 62 - 4 * k, 12 + 6 * k : 21 + 6 * k] = 110
    swept[:, 20:30] = 200  # a static background does not count
    assert describe(swept).full == "Moves the agent sprite 48 px right (114 pixels, around the bottom)."
    assert "the object sprite 48 px left" in describe(swept[::-1], i=4).full
    assert "48 px right and 32 px up" in describe(diagonal).full
    assert describe(swept[[0, 8, 1, 7, 2, 6, 3, 5, 4]], i=6).full.startswith("Changes the background")  # not monotonic
    swept[4, 78:80] = 0
    assert describe(swept).full.startswith("Changes")  # it vanishes on the way


@pytest.mark.parametrize("env", ["Hopper-v4", "Ant-v5"])
def test_element_description_says_if_the_pose_cannot_show_it(env):
    renderer = StateRenderer(new_agent(env))
    names, spread = renderer.observation_names, np.eye(len(renderer.observation_names))
    assert latent_descriptions.describe_elements(renderer, spread[0]).full == f"Changes {names[0]} most (1.00)."
    assert latent_descriptions.describe_elements(renderer, spread[-1] + spread[0] / 2).full == (
        f"Changes {names[-1]} most (1.00), then {names[0]} (0.50). "
        f"The drawing shows only the pose, so {names[-1]} is not visible in it."
    )
    assert not latent_descriptions.describe_elements(renderer, spread[2] / 100).has_effect


@pytest.mark.parametrize(("error", "expected"), [(0.1, "“horizontal”"), (0.9, "no true factor")])
def test_factor_is_named_only_if_it_is_recovered(error, expected):
    renderer, dci = SimpleNamespace(factor_names=["vertical", "horizontal"]), {"importance": [[0, 1]]}
    assert expected in latent_descriptions.describe_factor(renderer, dci | {"informativeness": [0, error]}, 0)


def test_policy_sentence_describes_the_displayed_state_with_a_direction():
    renderer, ramp = SimpleNamespace(action_names=["lift", "turn"]), np.linspace(-0.5, 0.5, 9)[:, None]
    results = {"audit": {"frozen": {"mu2": 12.0}}, "policy_response": {"mu1": ramp * [1, 0]}}
    examples = {"policy": {0: ramp * [0.1, -1], 1: ramp * [1, 0], 2: ramp * [0.01, 0]}}
    first, second, third = (
        latent_descriptions.describe_policy_response(renderer, results, examples, i) for i in range(3)
    )
    assert first == "In this state, turn responds most: as the latent increases, it falls from 0.50 to −0.50."
    assert "rises from −0.50 to 0.50" in second and "the return is 12" in second and "barely responds" in third
