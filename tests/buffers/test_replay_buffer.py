"""The replay buffer and its samplers, against reference implementations."""

import functools
from typing import NamedTuple

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.stats import chisquare

from bellmax.buffers import sum_tree, transfer
from bellmax.buffers.replay_buffer import ReplayBuffer
from bellmax.buffers.rollouts import RolloutSampler
from bellmax.buffers.samplers import LatestSampler, PrioritizedSampler, UniformSampler
from bellmax.compilation.programs import compile_unoptimized
from bellmax.prng import sample_permutations
from bellmax.timestep import ABSENT, FIRST, LIFE_LOST, MID, TERMINAL, TRUNCATED, TimeStep

GAMMA = 0.5
# The step types of one env in a vector step. After an episode end without a reset, only RESET is possible.
STEP, RESET = (MID, ABSENT), (ABSENT, FIRST)
EVENTS = [STEP, STEP, STEP, RESET, (TERMINAL, FIRST), (TRUNCATED, FIRST), (TERMINAL, ABSENT), (TRUNCATED, ABSENT)]
EVENTS += [(LIFE_LOST, ABSENT)]
histories = st.lists(st.tuples(st.sampled_from(EVENTS), st.sampled_from(EVENTS)), max_size=30)


class Entry(NamedTuple):
    obs: int
    action: int
    reward: float
    step_type: int


@functools.cache
def compile_sampler(sampler):
    buffer = sampler.buffer

    def add_step(buffer_state, state, action, timestep):
        next_state = buffer.add_step(buffer_state, action, timestep)
        return next_state, sampler.on_step_added(state, next_state, buffer_state.newest_indices)

    slots = np.arange(buffer.size)
    read_all = compile_unoptimized(
        lambda buffer_state: (
            buffer.is_transition_start(buffer_state, slots),
            buffer.get_transitions(buffer_state, slots, 1.0),
        )
    )
    return compile_unoptimized(add_step), read_all, compile_unoptimized(sampler.sample_indices)


class BufferHarness:
    """A ReplayBuffer and a reference implementation with one list per env. Every observation is a unique integer."""

    def __init__(self, sampler):
        self.buffer, self.buffer_state, self.sampler_state = (
            sampler.buffer,
            sampler.buffer.init_state(),
            sampler.init_state(),
        )
        self._add_step, self.read_all, self._sample = compile_sampler(sampler)
        self.reference, self.count, self.stacks_by_frame = [[] for _ in range(self.buffer.n_envs)], 0, {}
        self.add_events([RESET] * self.buffer.n_envs)

    def add_events(self, events):
        has_ended = [entries and entries[-1].step_type >= TRUNCATED for entries in self.reference]
        step_types = np.array([RESET if is_done else event for event, is_done in zip(events, has_ended, strict=True)]).T
        obs = self.count + 1 + np.arange(step_types.size).reshape(step_types.shape)
        self.count += step_types.size
        action, reward = obs[0] % 5, np.float32(obs % 7)
        stack = self.buffer.stack_size
        stacks = np.zeros((*step_types.shape, stack), np.int32)
        for row, env in zip(*np.nonzero(step_types != ABSENT), strict=True):
            padding = [-10 * obs[row, env] - age for age in range(stack - 1)] if row else []
            for frame in [*padding, obs[row, env]]:
                self.reference[env].append(Entry(frame, action[env], reward[row, env], step_types[row, env]))
            stacks[row, env] = [entry.obs for entry in self.reference[env][-stack:]]
        stacks = stacks.reshape(*step_types.shape, *self.buffer.obs_shape)
        self.stacks_by_frame |= {frames[-1]: frames for frames in stacks.reshape(-1, stack).tolist()}
        self.buffer_state, self.sampler_state = self._add_step(
            self.buffer_state, self.sampler_state, action, TimeStep(stacks, reward, step_types)
        )

    def get_expected(self):
        transitions = {}
        for entries in self.reference:
            retained = entries[-self.buffer.row_count :][self.buffer.stack_size - 1 :]
            for index, start in enumerate(retained):
                window = []
                for entry in retained[index + 1 : index + 1 + self.buffer.n_steps]:
                    if entry.step_type == FIRST:
                        break
                    window.append(entry)
                    if entry.step_type == LIFE_LOST:
                        break
                if window:
                    reward = sum(GAMMA**k * entry.reward for k, entry in enumerate(window))
                    discount = 0 if window[-1].step_type in (TERMINAL, LIFE_LOST) else GAMMA ** len(window)
                    transitions[start.obs] = (window[0].action, reward, discount, window[-1].obs)
        return transitions

    def get_actual(self):
        valid, batch = jax.device_get(self.read_all(self.buffer_state))
        obs, next_obs = (stacks[valid].reshape(-1, self.buffer.stack_size) for stacks in (batch.obs, batch.next_obs))
        assert all(frames == self.stacks_by_frame[frames[-1]] for frames in obs.tolist() + next_obs.tolist())
        rows = zip(batch.action[valid], batch.reward[valid], batch.discount[valid], next_obs[:, -1], strict=True)
        return dict(zip(obs[:, -1], rows, strict=True))

    def sample(self, seed, progress=0.0):
        slots, weights = jax.device_get(
            self._sample(self.sampler_state, self.buffer_state, jax.random.key(seed), progress)
        )
        return slots, np.array(self.buffer_state.obs)[slots], weights


def make_buffer(capacity=12, n_steps=3, stack=1):
    return ReplayBuffer(capacity, 2, (stack,) if stack > 1 else (), "int32", n_steps, GAMMA, stack)


def fill_buffer(sampler):
    harness, rng = BufferHarness(sampler), np.random.default_rng(0)
    for _ in range(100):
        harness.add_events([EVENTS[index] for index in rng.integers(len(EVENTS), size=2)])
    return harness


@pytest.mark.parametrize(("capacity", "n_steps", "stack"), [(12, 1, 1), (12, 3, 1), (2, 4, 1), (12, 3, 4), (2, 2, 2)])
@settings(deadline=None, derandomize=True, max_examples=40)
@given(history=histories)
@pytest.mark.slow
def test_buffer_and_priorities_match_a_list_reference(capacity, n_steps, stack, history):
    harness = BufferHarness(PrioritizedSampler(make_buffer(capacity, n_steps, stack), 4, 0.5, 0.4))
    for events in history:
        harness.add_events(events)
        expected = harness.get_expected()
        assert harness.get_actual() == expected
        assert len(expected) > 0 or all(
            entry.step_type == FIRST for entries in harness.reference for entry in entries[-stack - 1 :]
        )
        sampleable_slots = np.flatnonzero(np.array(harness.sampler_state.tree[-1]))
        assert set(np.array(harness.buffer_state.obs)[sampleable_slots]) == set(expected)


@pytest.mark.parametrize("capacity", [40, 1000], ids=["wrapped", "partially filled"])
def test_uniform_sampling_is_uniform_over_valid_transitions(capacity):
    harness = fill_buffer(UniformSampler(make_buffer(capacity), 20_000))
    _, obs, weights = harness.sample(0)
    sampled_obs, counts = np.unique(obs, return_counts=True)
    assert set(sampled_obs) == set(harness.get_expected())
    assert chisquare(counts).pvalue > 0.001
    assert (weights == 1).all()


def test_uniform_sampling_is_limited_to_written_slots():
    assert fill_buffer(UniformSampler(make_buffer(100_000), 8)).buffer_state.end_index <= 2 * 2 * 101


def test_prioritized_sampling_matches_its_formula():
    alpha, sampler = 0.6, PrioritizedSampler(make_buffer(600), 8, 0.6, 0.4)
    harness = fill_buffer(sampler)
    valid = np.flatnonzero(np.array(harness.sampler_state.tree[-1]))
    errors = np.float32(np.random.default_rng(1).uniform(0.1, 5, len(valid)))
    harness.sampler_state = compile_unoptimized(sampler.update_priorities)(harness.sampler_state, valid, -errors)
    probabilities = np.zeros(harness.buffer.size)
    probabilities[valid] = np.float64(errors) ** alpha / np.sum(np.float64(errors) ** alpha)

    counts = np.bincount(
        np.concatenate([harness.sample(seed)[0] for seed in range(2000)]), minlength=len(probabilities)
    )
    assert counts[valid].sum() == counts.sum()
    assert chisquare(counts[valid], probabilities[valid] * counts.sum()).pvalue > 0.001
    assert chisquare(counts[valid]).pvalue < 1e-9

    for progress, beta in [(0.0, 0.4), (0.5, 0.7), (1.0, 1.0)]:
        slots, _, weights = harness.sample(0, progress)
        expected = (len(valid) * probabilities[slots]) ** -beta
        assert_allclose(weights, expected / expected.max(), rtol=1e-4)

    harness.add_events([RESET, RESET])
    pending_slots = np.array(harness.buffer_state.newest_indices)
    harness.add_events([STEP, STEP])
    assert_allclose(np.ravel(harness.sampler_state.tree[-1])[pending_slots], errors.max() ** alpha, rtol=1e-5)


def test_sum_tree_never_samples_an_empty_leaf_or_accumulates_error():
    rng, set_leaves = np.random.default_rng(0), compile_unoptimized(sum_tree.set_leaves)
    tree, leaves = sum_tree.make_tree(5000), np.zeros(5000, np.float32)
    edges = np.float32([0, 1e-30, 0.5, np.nextafter(np.float32(1), 0), 1, 1.0001])
    for _ in range(200):
        index = rng.choice(4000, 64, replace=False)
        leaves[index] = 10 ** rng.uniform(-8, 8, 64) * (rng.random(64) < 0.3)
        tree = set_leaves(tree, index, leaves[index])
        actual, values = jax.device_get(
            compile_unoptimized(sum_tree.find_leaves)(tree, np.append(edges, np.float32(rng.random(100))))
        )
        assert (leaves[actual] > 0).all()
        assert (leaves[actual] == values).all()
    assert not np.any(set_leaves(tree, np.arange(5000), np.zeros(5000, np.float32))[0])


@pytest.mark.parametrize("n_steps", [1, 3])
def test_latest_sampler_uses_each_transition_once_with_its_full_window(n_steps):
    harness = BufferHarness(LatestSampler(make_buffer(2 * LatestSampler.compute_row_count(2, n_steps), n_steps), 2))
    rng, used = np.random.default_rng(0), []
    for _ in range(30):
        for _ in range(2):
            harness.add_events(
                [[STEP, (TERMINAL, FIRST), (TRUNCATED, FIRST)][index] for index in rng.integers(3, size=2)]
            )
        _, obs, weights = harness.sample(0)
        used += obs[weights > 0].tolist()
    expected = []
    for entries in harness.reference:
        starts = [entry.obs for entry in entries[:-1] if entry.step_type <= MID]
        expected += starts[: len(starts) - n_steps + 1]
    assert sorted(used) == sorted(expected)


def test_rollout_lambda_returns_match_the_forward_view():
    length, q_lambda = 6, 0.7
    sampler = RolloutSampler(make_buffer(2 * LatestSampler.compute_row_count(length, 1), 1), length, 4, 6, q_lambda)
    harness, rng = BufferHarness(sampler), np.random.default_rng(0)
    collect = compile_unoptimized(
        lambda buffer_state: sampler.build_rollout(buffer_state, jax.random.key(0), lambda obs, _: jax.numpy.sin(obs))
    )
    events = [STEP, STEP, STEP, (TERMINAL, FIRST), (TRUNCATED, FIRST), (LIFE_LOST, ABSENT)]
    for _ in range(20):
        for _ in range(length):
            harness.add_events([events[index] for index in rng.integers(len(events), size=2)])
        expected = {}
        for entries in harness.reference:
            for start in [i for i in range(len(entries) - 1) if entries[i + 1].step_type != FIRST][-length:]:
                n_step_returns, rewards = [], 0
                for k, entry in enumerate(entries[start + 1 :]):
                    rewards += GAMMA**k * entry.reward
                    value = 0 if entry.step_type in (TERMINAL, LIFE_LOST) else np.sin(entry.obs)
                    n_step_returns.append(rewards + GAMMA ** (k + 1) * value)
                    if entry.step_type != MID:
                        break
                *shorter, longest = n_step_returns
                weighted_sum = sum((1 - q_lambda) * q_lambda**k * value for k, value in enumerate(shorter))
                expected[entries[start].obs] = weighted_sum + q_lambda ** len(shorter) * longest
        rollout = jax.device_get(collect(harness.buffer_state))
        actual = dict(zip(np.array(harness.buffer_state.obs)[rollout.slots], rollout.returns, strict=True))
        assert actual == pytest.approx(expected, abs=1e-4)
        assert (np.sort(rollout.batches.reshape(2, -1)) == np.arange(2 * length)).all()  # two full epochs


@pytest.mark.parametrize("size", [1, 4, 37])
def test_permutations_have_uniform_leading_pairs(size):
    count = 30_000
    rows = np.asarray(compile_unoptimized(lambda: sample_permutations(jax.random.key(size), count, size))())
    assert (np.sort(rows) == np.arange(size)).all()
    if size > 1:
        pairs = np.bincount(rows[:, 0] * size + rows[:, 1], minlength=size**2)[~np.eye(size, dtype=bool).ravel()]
        assert chisquare(pairs).pvalue > 0.001


@pytest.mark.parametrize("stack", [1, 3])
@pytest.mark.parametrize("missing_index", range(6))
def test_missing_segment_never_joins_unrelated_steps(stack, missing_index):
    harness, chunks, expected = BufferHarness(UniformSampler(make_buffer(n_steps=1, stack=stack), 1)), [], set()

    def list_transitions(buffer_state):
        valid, batch = jax.device_get(harness.read_all(jax.device_put(buffer_state)))
        return {(batch.obs[index].tobytes(), batch.next_obs[index].tobytes()) for index in np.flatnonzero(valid)}

    write_counts = 0
    for _ in range(6):
        for _ in range(3):
            harness.add_events([STEP, STEP])
            expected |= list_transitions(harness.buffer_state)
        counts, write_counts = (
            np.asarray(harness.buffer_state.write_counts, np.int64) - write_counts,
            np.asarray(harness.buffer_state.write_counts),
        )
        chunks += transfer.copy_latest_chunks(harness.buffer, harness.buffer_state, counts)
    chunks[missing_index] = None
    buffer_state, is_complete = transfer.load_segments(harness.buffer, harness.buffer.init_state(), chunks)
    actual = list_transitions(harness.buffer_state.replace_columns(buffer_state.get_columns()))
    assert not is_complete and actual and actual <= expected
