"""`Selection` as ONNX nodes, behind a detector's decoded boxes and scores."""

from typing import Any

from lightning_tricks.layers.detections import Selection

# `kept` has a row of image, class and box for each detection.
GRAPH = """
suppress (float[batch, n, 4] all_boxes, float[batch, n, classes] all_scores)
=> (int64[found] image, float[found, 4] boxes, float[found] scores, int64[found] labels)
<
    int64 zero = {{0}}, int64 one = {{1}}, int64[2] image_and_box = {{0, 2}},
    int64[1] limit = {{{limit}}}, float[1] max_overlap = {{{max_overlap:.9f}}},
    float[1] min_score = {{{min_score:.9f}}}
>
{{
    by_class = Transpose <perm = [0, 2, 1]> (all_scores)
    kept = NonMaxSuppression(all_boxes, by_class, limit, max_overlap, min_score)
    image = Gather <axis = 1> (kept, zero)
    labels = Gather <axis = 1> (kept, one)
    scores = GatherND(by_class, kept)
    places = Gather <axis = 1> (kept, image_and_box)
    chosen = GatherND(all_boxes, places)
    {ending}
}}
"""
PLAIN = "boxes = Identity(chosen)"
# Each chosen box, as [found, 1, 4], meets all boxes of its image, as [found, n, 4].
VOTING = """
    second = Constant <value_ints = [1]> ()
    third = Constant <value_ints = [2]> ()
    halves = Constant <value_ints = [2, 2]> ()
    own = Unsqueeze(chosen, second)
    others = Gather(all_boxes, image)
    own_low, own_high = Split <axis = 2> (own, halves)
    other_low, other_high = Split <axis = 2> (others, halves)
    low = Max(own_low, other_low)
    high = Min(own_high, other_high)
    signed_sides = Sub(high, low)
    shared_sides = Relu(signed_sides)
    own_sides = Sub(own_high, own_low)
    other_sides = Sub(other_high, other_low)
    shared = ReduceProd <keepdims = 0> (shared_sides, third)
    own_area = ReduceProd <keepdims = 0> (own_sides, third)
    other_area = ReduceProd <keepdims = 0> (other_sides, third)
    both = Add(own_area, other_area)
    joint = Sub(both, shared)
    voting = Constant <value_float = {voting:.9f}> ()
    needed = Mul(joint, voting)
    is_near = GreaterOrEqual(shared, needed)

    image_and_class = Constant <value_ints = [0, 1]> ()
    rows = Gather <axis = 1> (kept, image_and_class)
    other_scores = GatherND(by_class, rows)
    least = Constant <value_float = {least:.9f}> ()
    is_candidate = Greater(other_scores, least)
    is_voter = And(is_near, is_candidate)
    nothing = Constant <value_float = 0.0> ()
    weights = Where(is_voter, other_scores, nothing)
    column = Unsqueeze(weights, third)
    weighted = Mul(column, others)
    sums = ReduceSum <keepdims = 0> (weighted, second)
    totals = ReduceSum(weights, second)
    boxes = Div(sums, totals)
"""


def with_suppression(model: Any, selection: Selection, min_score: float) -> Any:
    """Make an `onnx.ModelProto` return a row for each detection that scores above `min_score`."""
    import onnx

    ending = PLAIN
    if selection.voting is not None:
        ending = VOTING.format(voting=selection.voting, least=min(selection.min_score, min_score))
    text = GRAPH.format(
        limit=selection.limit, max_overlap=selection.max_overlap, min_score=min_score, ending=ending
    )
    # The prefix keeps the network's names apart from those above.
    network = onnx.compose.add_prefix_graph(model.graph, "network/", rename_inputs=False)
    joints = [("network/boxes", "all_boxes"), ("network/scores", "all_scores")]
    model.graph.CopyFrom(onnx.compose.merge_graphs(network, onnx.parser.parse_graph(text), joints))
    return model
