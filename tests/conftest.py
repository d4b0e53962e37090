import os

import hypothesis
import jax
import pytest

# Tiny models take longer to optimise than to run. XLA reads this when its backend starts.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
# Sharding tests need several devices. Everything else runs on the first.
jax.config.update("jax_num_cpu_devices", 8)
# A GPU rounds float32 products to ten bits by default, and the references do not.
os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
jax.config.update("jax_default_matmul_precision", "highest")

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    """Most of the tests' time is compilation, and many compile the same programs."""
    if not jax.config.jax_compilation_cache_dir:
        jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("compiled")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


@pytest.fixture(scope="session")
def environment(compilation_cache):
    """For a process of its own, with this one's compilation cache."""
    return os.environ | {
        "JAX_COMPILATION_CACHE_DIR": jax.config.jax_compilation_cache_dir,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }


@pytest.fixture
def on_cpu():
    if jax.default_backend() != "cpu":
        pytest.skip("needs the CPU's devices or threads")


@pytest.fixture(scope="module")
def strict_promotion():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield
