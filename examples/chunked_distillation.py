"""Distill one linear head into another, without ever holding all of the logits.

The loss is a loop over chunks of rows. ``jax.checkpoint`` makes the backward pass recompute each
chunk's logits, so memory grows with the chunk size and not with the number of rows.
"""

import jax
import jax.numpy as jnp
import optax

import infogeo_jax as ig

ROW_COUNT, CHUNK_SIZE, FEATURE_COUNT, VOCABULARY_SIZE = 1024, 32, 16, 8192
CATEGORICAL = ig.families.categorical(VOCABULARY_SIZE)
OPTIMIZER = optax.adam(0.1)


def compute_loss(student: jax.Array, teacher: jax.Array, features: jax.Array) -> jax.Array:
    """Computes the mean of KL(teacher‖student) over the rows of ``features``."""

    @jax.checkpoint
    def compute_chunk_kls(chunk: jax.Array) -> jax.Array:
        return ig.kl_divergence(CATEGORICAL, chunk @ teacher, chunk @ student)

    return jax.lax.map(compute_chunk_kls, features.reshape(-1, CHUNK_SIZE, FEATURE_COUNT)).mean()


@jax.jit
def update_student(
    student: jax.Array, opt_state: optax.OptState, teacher: jax.Array, features: jax.Array
) -> tuple[optax.Params, optax.OptState, jax.Array]:
    loss, grad = jax.value_and_grad(compute_loss)(student, teacher, features)
    updates, opt_state = OPTIMIZER.update(grad, opt_state)
    return optax.apply_updates(student, updates), opt_state, loss


def generate_data() -> tuple[jax.Array, jax.Array]:
    """Returns the teacher's weights and the features."""
    teacher_key, feature_key = jax.random.split(jax.random.key(0))
    teacher = 0.5 * jax.random.normal(teacher_key, (FEATURE_COUNT, VOCABULARY_SIZE))
    return teacher, jax.random.normal(feature_key, (ROW_COUNT, FEATURE_COUNT))


def distill_head(step_count: int = 20) -> tuple[list[float], int]:
    """Trains the student. Returns the loss at each step, and the peak bytes of one step."""
    teacher, features = generate_data()
    student = jnp.zeros_like(teacher)
    opt_state, losses = OPTIMIZER.init(student), []
    update = update_student.lower(student, opt_state, teacher, features).compile()
    for _ in range(step_count):
        student, opt_state, loss = update(student, opt_state, teacher, features)
        losses.append(float(loss))
    memory = update.memory_analysis()
    assert memory is not None
    io_bytes = memory.argument_size_in_bytes + memory.output_size_in_bytes
    return losses, io_bytes + memory.temp_size_in_bytes


if __name__ == "__main__":
    losses, peak_bytes = distill_head()
    print(f"The mean KL decreases from {losses[0]:.3f} to {losses[-1]:.3f} nats.")
    print(f"A step needs {peak_bytes / 2**20:.0f} MiB at its peak.")
    print(f"The logits of both heads would take {8 * ROW_COUNT * VOCABULARY_SIZE / 2**20:.0f} MiB.")
