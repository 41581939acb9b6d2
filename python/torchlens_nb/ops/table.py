"""The one table of torch functions: which names are the same function, and what kind each is.

Ask with an op's `func`, however the model spelled it: `op.func in VIEWS`, or
`canonical(op.func) == "mul"`. Torch's schemas and tags answer where they can. They are read for
each name when it is first met, because reading them all would slow the import.
"""

import functools
from collections.abc import Callable, Container

from torchlens_nb.internals.schemas import has_tag, is_view

# Each group is one function, and its first name is the canonical one. Torch marks aliases only in
# its docstrings, which a test holds this list to.
_SAME = (
    "abs absolute, acos arccos, acosh arccosh, asin arcsin, asinh arcsinh, atan arctan, "
    "atan2 arctan2, atanh arctanh, clamp clip, cat concat concatenate, vstack row_stack, "
    "div divide true_divide, mul multiply, sub subtract, neg negative, trunc fix, outer ger, "
    "gt greater, ge greater_equal, lt less, le less_equal, ne not_equal, sigmoid expit, "
    "digamma psi, igamma gammainc, igammac gammaincc, lgamma gammaln, mvlgamma multigammaln, "
    "transpose swapaxes swapdims, movedim moveaxis, mH adjoint, T numpy_T, H matrix_H, "
    "expand broadcast_to, view unsafe_view, getitem index, positive pos, trapezoid trapz, "
    "matmul linalg_matmul mm bmm mv dot, diagonal linalg_diagonal, det linalg_det, "
    "inverse linalg_inv, pinverse linalg_pinv, slogdet linalg_slogdet, "
    "matrix_exp linalg_matrix_exp, matrix_power linalg_matrix_power, "
    "orgqr linalg_householder_product, cross_entropy cross_entropy_loss, nll_loss nll_loss_nd, "
    "layer_norm native_layer_norm, group_norm native_group_norm, batch_norm native_batch_norm, "
    "dropout native_dropout, bitwise_and and, bitwise_or or, bitwise_xor xor, bitwise_not invert"
)
_CANONICAL = {name: group.split()[0] for group in _SAME.split(",") for name in group.split()}


@functools.lru_cache(maxsize=4096)
def canonical(func: str) -> str:
    """The one name for all spellings of a function, such as `mul` for `multiply`."""
    name = func.removeprefix("special_")
    if name.endswith("_copy") and is_view(view := name.removesuffix("_copy")):
        name = view
    return _CANONICAL.get(name, name)


class Functions(Container[str]):
    """A set of functions, which holds every spelling of each."""

    def __init__(self, holds: Callable[[str], bool]) -> None:
        self._holds = functools.lru_cache(maxsize=4096)(holds)

    def __contains__(self, func: object) -> bool:
        return self._holds(func)

    def __or__(self, other: Container[str]) -> "Functions":
        return Functions(lambda func: func in self or func in other)

    def __sub__(self, other: Container[str]) -> "Functions":
        return Functions(lambda func: func in self and func not in other)


def functions(names: str) -> Functions:
    """The functions with these names. `*_loss` and `new_*` stand for all that end or start so."""
    exact = {canonical(name) for name in names.split() if "*" not in name}
    ends = tuple(name[1:] for name in names.split() if name[0] == "*")
    starts = tuple(name[:-1] for name in names.split() if name[-1] == "*")
    return Functions(
        lambda func: canonical(func) in exact or func.endswith(ends) or func.startswith(starts)
    )


def _tagged(tag: str) -> Functions:
    return Functions(lambda func: has_tag(func, tag) or has_tag(canonical(func), tag))


# Functions that move cells and compute nothing.
FLOAT_CASTS = functions("to type type_as float double half bfloat16 cfloat cdouble chalf")
CASTS = FLOAT_CASTS | functions("long int short char byte bool")
# The result has the same cells in the same places.
COPIES = functions(
    "clone contiguous alias detach data deepcopy cpu cuda pin_memory lift_fresh positive "
    "conj conj_physical resolve_conj resolve_neg"
)
# The cells keep their order.
RESHAPES = functions(
    "view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze atleast_*"
)
TRANSPOSES = functions("permute transpose t T mT H mH movedim")
# The result may share the memory of the first operand. A sparse tensor's indices are not its cells.
VIEWS = (Functions(lambda func: is_view(canonical(func))) | RESHAPES | TRANSPOSES) - functions(
    "*indices copy"
) | functions("getitem data real")
# Every cell of the result is a cell of the first operand, at most rounded.
REARRANGES = (
    FLOAT_CASTS
    | COPIES
    | VIEWS
    | functions(
        "flip fliplr flipud roll rot90 repeat tile repeat_interleave index_select gather take "
        "take_along_dim masked_select unsafe_split unsafe_chunk pixel_shuffle pixel_unshuffle"
    )
)
JOINS = functions("cat stack hstack vstack dstack column_stack")
LOOKUPS = functions("embedding embedding_bag")
UNINITIALISED = functions("empty* new_empty*")
# These take only a shape, a dtype or a device from their first operand, or from their second.
SHAPED_LIKE = functions("*_like new_*")
SHAPED_AS = functions("type_as view_as reshape_as expand_as to")
# These make a tensor of numbers that the code has given.
FROM_NUMBERS = functions("tensor as_tensor asarray new_tensor scalar_tensor")
FILLS = functions(
    "zeros ones full zeros_like ones_like full_like new_zeros new_ones new_full fill zero"
)
# Each cell of the result is a cell of an operand or a given number, as the caller asks.
SELECTS = (
    REARRANGES
    | JOINS
    | FILLS
    | functions("where masked_fill index_fill setitem index_put copy embedding")
)
MOVES_DATA = (SELECTS - functions("where masked_fill index_fill")) | (
    CASTS | FROM_NUMBERS | UNINITIALISED | functions("pad arange input output")
)

# Functions that compute.
ARITHMETIC = functions("add sub rsub mul div")
POINTWISE = _tagged("pointwise") | functions(
    "log_sigmoid relu6 softplus elu celu selu mish hardswish hardsigmoid hardtanh leaky_relu where"
)
# A NaN in an operand always gives a NaN in the same place of the result.
KEEPS_NAN = ARITHMETIC | functions(
    "neg addcmul addcdiv sqrt rsqrt exp log abs square sin cos tanh sigmoid"
)
# These ask whether a cell is bad, and so have the right answer for one.
TESTS = functions("isnan isinf isfinite isneginf isposinf isreal isclose eq ne")
COMPARISONS = TESTS | functions("gt ge lt le isin")
# These are there to remove NaN.
SKIPS_NAN = functions("nan* fmax fmin")
# These give the right limit for an infinite operand.
SATURATES = functions(
    "softmax log_softmax softmin logsumexp logaddexp logcumsumexp cross_entropy exp exp2 expm1 "
    "sigmoid log_sigmoid tanh atan erf softplus relu relu6 hardtanh clamp clamp_min clamp_max max "
    "min amax amin maximum minimum cummax cummin argmin lt le gt ge sign"
)
TOTALS = functions("sum mean nansum nanmean norm linalg_norm linalg_vector_norm")
MOMENTS = functions("mean sum var std var_mean std_mean")
PRODUCTS = functions("matmul einsum tensordot inner vdot")
ADDS_TO_INPUT = functions("addmm addmv addbmm baddbmm")
# A product with a sum or a bias.
AFFINE = ADDS_TO_INPUT | functions("linear bilinear")
CONVOLUTIONS = functions("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
ATTENTION = functions("scaled_dot_product_attention flex_attention")
RECURRENT = functions("lstm gru rnn_tanh rnn_relu")
# The first use the statistics of their operand alone, and the others may use stored ones.
ROW_NORMS = functions("layer_norm rms_norm group_norm")
NORMS = ROW_NORMS | functions("batch_norm instance_norm")
DIVIDES_BY_NORM = NORMS | functions(
    "normalize cosine_similarity cosine_embedding_loss weight_norm renorm corrcoef "
    "local_response_norm"
)
DROPOUTS = functions("*dropout dropout1d dropout2d dropout3d")
RANDOM = (
    _tagged("nondeterministic_seeded")
    | DROPOUTS
    | functions("gumbel_softmax kaiming_uniform fractional_max_pool*")
)

LOSSES_OF_LOGITS = functions(
    "cross_entropy binary_cross_entropy_with_logits multilabel_soft_margin_loss"
)
LOSSES_OF_LOG_PROBABILITIES = functions("nll_loss kl_div ctc_loss")
# These compare a prediction with a target of the same shape.
LOSSES_OF_DISTANCE = functions(
    "mse_loss l1_loss smooth_l1_loss huber_loss poisson_nll_loss gaussian_nll_loss"
)
LOSSES = LOSSES_OF_LOGITS | functions("*_loss kl_div binary_cross_entropy")
