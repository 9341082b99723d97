"""The fast forms of convolution and pooling, against the stock ones."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import lax

import jaxcl
from jaxcl.models import Network
from jaxcl.models.cnn import layer_by_layer
from jaxcl.models.convolution import convolve
from jaxcl.models.winograd import pooled_convolutions

LAST = ("NHWC", "HWIO", "NHWC")


def normal(*shapes, dtype=np.float64):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def with_gradients(function):
    def both(*arguments):
        y, pull_back = jax.vjp(function, *arguments)
        return y, pull_back(jnp.cos(jnp.arange(y.size, dtype=y.dtype)).reshape(y.shape))

    return both


def assert_same(ours, stock, *arguments, tolerance=1e-12):
    with jax.enable_x64(jax.tree.leaves(arguments)[0].dtype == np.float64):
        found, wanted = (jax.tree.map(np.asarray, jax.jit(each)(*arguments)) for each in (ours, stock))
    for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(one, other, rtol=0, atol=tolerance * np.abs(other).max(), strict=True)


def both_forms(strides=(1, 1), padding="SAME", **settings):
    settings = {"window_strides": strides, "padding": padding, "dimension_numbers": LAST} | settings
    return [functools.partial(form, **settings) for form in (convolve, lax.conv_general_dilated)]


def lowered(function, platform, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


def stock_layers(x, kernels, biases):
    for kernel, bias in zip(kernels, biases, strict=True):
        x = jax.nn.relu(lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=LAST) + bias)
        x = lax.reduce_window(x, -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    return x


def layers(shape, channels, dtype=np.float64):
    kernels = [(3, 3, n, m) for n, m in zip((shape[-1], *channels), channels, strict=False)]
    x, *params = normal(shape, *kernels, *channels, dtype=dtype)
    return x, params[: len(channels)], params[len(channels) :]


@pytest.mark.parametrize(
    ("image", "kernel", "strides", "padding"),
    [
        ((2, 6, 5, 3), (3, 3, 3, 4), (1, 1), "SAME"),
        ((1, 6, 7, 9), (3, 3, 9, 4), (2, 2), "SAME"),
        ((2, 6, 6, 8), (1, 1, 8, 4), (2, 2), "VALID"),
        ((2, 7, 8, 2), (2, 3, 2, 4), (1, 3), [(2, 0), (-1, 1)]),
    ],
)
def test_values_and_gradients_are_the_stock_ones(image, kernel, strides, padding):
    assert_same(*map(with_gradients, both_forms(strides, padding)), *normal(image, kernel))


@pytest.mark.parametrize(
    ("kernel", "settings"),
    [
        ((3, 3, 4, 4), {"rhs_dilation": (2, 1)}),
        ((3, 3, 4, 4), {"lhs_dilation": (1, 2), "padding": [(1, 1), (1, 1)]}),
        ((3, 3, 2, 4), {"feature_group_count": 2}),
        ((3, 3, 4, 4), {"batch_group_count": 2}),
        ((4, 4, 4, 4), {"dimension_numbers": None}),
    ],
)
def test_other_kinds_of_convolution_are_right_too(kernel, settings):
    assert_same(*both_forms(**settings), *normal((2, 4, 4, 4), kernel))


@pytest.mark.parametrize("axes", [(0, 0), (0, None), (None, 0)])
def test_lanes_never_become_a_grouped_convolution(axes):
    shapes = zip([(2, 4, 4, 8), (3, 3, 8, 2)], axes, strict=True)
    arguments = normal(*(shape if axis is None else (3, *shape) for shape, axis in shapes))
    ours, stock = (jax.vmap(form, axes) for form in both_forms())
    assert_same(with_gradients(ours), with_gradients(stock), *arguments)
    assert "feature_group_count = 3" not in lowered(with_gradients(ours), "cpu", *arguments)


@pytest.mark.parametrize(("platform", "convolutions"), [("cpu", 1), ("cuda", 0), ("tpu", 3)])
def test_each_backend_gets_its_form(platform, convolutions):
    text = lowered(with_gradients(both_forms()[0]), platform, *normal((2, 4, 4, 8), (3, 3, 8, 2)))
    assert text.count("stablehlo.convolution") == convolutions


def test_flax_layers_take_it():
    def outputs(form, x):
        settings = {"strides": 2, "conv_general_dilated": form}
        new, old = nnx.Conv(3, 2, (3, 3), rngs=nnx.Rngs(0), **settings), linen.Conv(2, (3, 3), **settings)
        return new(x), old.apply({"params": {"kernel": new.kernel[...], "bias": new.bias[...]}}, x)

    ours, stock = (functools.partial(outputs, form) for form in (convolve, lax.conv_general_dilated))
    (x,) = normal((2, 5, 5, 3), dtype=np.float32)
    assert_same(ours, stock, x, tolerance=1e-5)
    assert "stablehlo.convolution" not in lowered(ours, "cpu", x)


@pytest.mark.parametrize(
    ("form", "shape", "channels", "dtype", "tolerance"),
    [
        (pooled_convolutions, (11, 11, 15, 3), (4, 5), np.float64, 1e-12),
        (pooled_convolutions, (1, 8, 9, 1), (4, 3, 5), np.float32, 1e-5),
        (layer_by_layer, (3, 11, 14, 3), (4, 5), np.float64, 1e-12),
    ],
)
def test_pooled_layers_are_the_stock_ones(form, shape, channels, dtype, tolerance):
    arguments = layers(shape, channels, dtype)
    assert_same(with_gradients(form), with_gradients(stock_layers), *arguments, tolerance=tolerance)


def test_per_example_gradients_of_each_lane_are_the_stock_ones():
    def gradients(form, x, *params):
        of_example = jax.grad(lambda params, image: jnp.square(form(image[None], *params)).sum())
        return jax.vmap(jax.vmap(of_example, (None, 0)), (0, None))(params, x)

    x, *params = layers((3, 4, 4, 2), (3, 4))
    lanes = jax.tree.map(lambda leaf: np.stack([leaf, 1 - leaf]), params)
    assert_same(
        *(functools.partial(gradients, form) for form in (pooled_convolutions, stock_layers)), x, *lanes
    )


@pytest.mark.parametrize("form", [pooled_convolutions, layer_by_layer])
def test_a_tied_maximum_passes_its_gradient_once(form):
    # Each layer copies its input, so all 16 pixels tie for the one output.
    copy, bias = np.pad(np.ones((1, 1, 1, 1), "f"), [(1, 1), (1, 1), (0, 0), (0, 0)]), np.zeros(1, "f")
    gradient = jax.jit(jax.grad(lambda x: form(x, [copy] * 2, [bias] * 2).sum()))(np.ones((1, 4, 4, 1), "f"))
    assert gradient.sum() == 1
    assert gradient.min() >= 0


def test_the_cnn_is_the_stock_network_on_every_backend():
    network = Network(jaxcl.CNN(channels=(3, 4), hidden=(5,)), (9, 8), 2)
    leaves, structure = jax.tree.flatten(jax.eval_shape(network.init, jax.random.key(0))[0])
    x, *leaves = normal((7, 9, 8), *(leaf.shape for leaf in leaves))
    params = jax.tree.unflatten(structure, leaves)

    def stock(params, x):
        filters, (hidden, last) = params["convolutions"].values(), params["head"]["layers"].values()
        x = stock_layers(x[..., None], *([each[name] for each in filters] for name in ("kernel", "bias")))
        x = jax.nn.relu(x.reshape(7, -1) @ hidden["kernel"].T + hidden["bias"])
        return x @ last["kernel"].T + last["bias"]

    def ours(params, x):
        return network(params, {}, x).logits

    assert_same(ours, stock, params, x)
    for platform in ("cuda", "tpu"):
        text = lowered(with_gradients(ours), platform, params, x)
        assert ("stablehlo.convolution" in text) == (platform == "tpu")


@pytest.mark.parametrize(
    ("shape", "message"),
    [((20,), "needs images"), ((8, 8, 8, 1), "needs images"), ((3, 8, 8), "at least 4×4")],
)
def test_the_cnn_refuses_what_is_not_an_image_of_enough_pixels(shape, message):
    with pytest.raises(jaxcl.InputError, match=message):
        jaxcl.CNN().build(shape, 2, nnx.Rngs(0))
