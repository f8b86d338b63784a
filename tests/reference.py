"""The models as the papers write them: one sentence at a time, in plain PyTorch."""

from math import cos, sin

import torch
from torch.nn.functional import cosine_similarity, cross_entropy

from helpers import END, START


def step_gru(cell, inputs, state):
    weights = (cell.input.weight, cell.state.weight, cell.input.bias, cell.state.bias)
    return torch.gru_cell(inputs[None], state[None], *weights)[0]


def run_gru(cell, inputs, state):
    return torch.stack([state := step_gru(cell, word, state) for word in inputs])


def compute_context(attention, values, state):
    scores = attention.score(torch.tanh(attention.key(values) + attention.query(state)))
    return scores[:, 0].softmax(0) @ values


def compute_logits(model, source, features, previous):
    variant, fusion, d = model.spec.variant, model.fusion, None
    if features is not None:
        features = torch.as_tensor(features).to(model.image_mean.dtype)
    if features is not None and variant != "explicit":
        features = (features - model.image_mean) / model.image_scale
        if features.isnan().all():
            features = model.no_image.expand_as(features)
    if variant in ("img_d", "img_e", "img_2w"):
        d = fusion.outer(fusion.inner(features))
    compute = {
        "gru": compute_gru_logits,
        "lstm": compute_lstm_logits,
        "transformer": compute_transformer_logits,
    }[model.settings.architecture]
    return compute(model, torch.tensor(source), features, d, torch.tensor(previous))


def compute_annotations(model, source):
    """The output of a text-only encoder."""
    encode = {"gru": encode_gru, "lstm": encode_lstm, "transformer": encode_transformer}
    return encode[model.settings.architecture](model, torch.tensor(source), None, None)[0]


def fuse_source_embeddings(model, words, q, d):
    match model.spec.variant:
        case "img_2w":
            return torch.cat([d[None], words, d[None]])
        case "init_enc":
            return torch.cat([model.fusion.to_word(q)[None], words])
        case "proj":
            return torch.stack([word + torch.relu(model.fusion.project(q)) for word in words])
        case "explicit":
            categories = words.new_zeros(len(words), q.shape[1] - 2)
            for slot in q:
                categories[int(slot[0]) : int(slot[1])] = slot[2:]
            return torch.cat([words, categories], 1)
    return words


def compute_encoder_initial_states(model, d, zeros):
    if model.spec.variant != "img_e":
        return zeros, zeros
    return torch.tanh(model.fusion.forwards(d)), torch.tanh(model.fusion.backwards(d))


def fuse_annotations(model, annotations, features):
    fusion = model.fusion

    def apply_gate(h):
        v = fusion.project(features)
        return h + fusion.gate(torch.cat([h, v])).sigmoid() * v

    def apply_selective_attention(h):
        weights = (fusion.key(features) @ fusion.query(h) / len(h) ** 0.5).softmax(0)
        a = weights @ fusion.value(features)
        gate = fusion.gate(torch.cat([a, h])).sigmoid()
        return (1 - gate) * h + gate * a

    if model.spec.variant == "resizing":  # the plugin of test_training_hooks.py
        return torch.cat([fusion.project(features)[None], annotations[::2]])
    fuse = {"gated": apply_gate, "selective": apply_selective_attention}.get(
        model.spec.variant, lambda h: h
    )
    return torch.stack([fuse(h) for h in annotations])


def compute_decoder_initial_state(model, summary, q, d):
    match model.spec.variant:
        case "img_d":
            return torch.tanh(model.bridge(summary) + model.fusion.to_state(d))
        case "decinit" | "init_dec":
            return torch.tanh(model.fusion.to_state(q))
    return torch.tanh(model.bridge(summary))


def fuse_target_embeddings(model, words, q):
    return words * torch.tanh(model.fusion.gate(q)) if model.spec.variant == "trgmul" else words


def fuse_context(model, context, features, state, proposal):
    variant, fusion = model.spec.variant, model.fusion
    if variant not in ("doubly_attentive", "hierattn"):
        return context
    image_context = compute_context(fusion.attention, features, proposal)
    if variant == "doubly_attentive":
        return torch.cat([context, torch.sigmoid(fusion.gate(state)) * image_context])
    scores, projections = [], []
    for layer, c in ((fusion.text, context), (fusion.image, image_context)):
        u, p = layer.weight[: len(state)], layer.weight[len(state) :]
        scores.append(fusion.score(torch.tanh(fusion.query(proposal) + u @ c)))
        projections.append(p @ c)
    return torch.cat(scores).softmax(0) @ torch.stack(projections)


def run_torch_layer(layer_class, our_layer, settings, *inputs, **options):
    """torch's own layer, on our weights."""
    sizes = (settings.embedding, settings.heads, settings.hidden)
    layer = layer_class(*sizes, dropout=0, norm_first=settings.norm == "before", device="meta")
    attentions, norms = {"self_attn": our_layer.attention}, [our_layer.attending, our_layer.feeding]
    if layer_class is torch.nn.TransformerDecoderLayer:
        attentions["multihead_attn"] = our_layer.source_attention
        norms.insert(1, our_layer.reading)
    modules = {"linear1": our_layer.feed_forward[0], "linear2": our_layer.feed_forward[2]}
    modules |= {f"norm{number}": residual.norm for number, residual in enumerate(norms, 1)}
    modules |= {f"{name}.out_proj": attention.output for name, attention in attentions.items()}
    weights = {}
    for part in ("weight", "bias"):
        weights |= {f"{name}.{part}": getattr(module, part) for name, module in modules.items()}
        for name, attention in attentions.items():
            projections = [getattr(p, part) for p in (attention.query, attention.key_value)]
            weights[f"{name}.in_proj_{part}"] = torch.cat(projections)
    return torch.func.functional_call(layer, weights, inputs, options, strict=True)


def add_positions(words):
    length, width = words.shape
    table = [
        [function(t / 10_000 ** (i / width)) for function in (sin, cos) for i in range(0, width, 2)]
        for t in range(length)
    ]
    return words + words.new_tensor(table)


def encode_transformer(model, source, features, d):
    settings, width = model.settings, model.settings.embedding
    words = fuse_source_embeddings(model, model.embedding(source) * width**0.5, features, d)
    memory = add_positions(model.narrow(words))
    for layer in model.encoder:
        memory = run_torch_layer(torch.nn.TransformerEncoderLayer, layer, settings, memory)
    return fuse_annotations(model, model.encoder_norm(memory), features), None


def compute_transformer_logits(model, source, features, d, previous):
    settings, width = model.settings, model.settings.embedding
    memory, _ = encode_transformer(model, source, features, d)
    states = add_positions(
        fuse_target_embeddings(model, model.embedding(previous) * width**0.5, features)
    )
    future = torch.ones(len(states), len(states), dtype=torch.bool).triu(1)
    for layer in model.decoder:
        layer_class = torch.nn.TransformerDecoderLayer
        states = run_torch_layer(layer_class, layer, settings, states, memory, tgt_mask=future)
    weight = (model.embedding if settings.tied_output else model.output).weight
    return model.decoder_norm(states) @ weight[: len(model.output.bias)].T + model.output.bias


def encode_gru(model, source, features, d):
    words = fuse_source_embeddings(model, model.source_embedding(source), features, d)
    starts = compute_encoder_initial_states(model, d, words.new_zeros(model.settings.hidden))
    forwards = run_gru(model.encoder.forwards, words, starts[0])
    backwards = run_gru(model.encoder.backwards, words.flip(0), starts[1]).flip(0)
    annotations = fuse_annotations(model, torch.cat([forwards, backwards], 1), features)
    return annotations, torch.cat([backwards[0], forwards[-1]])


def compute_gru_logits(model, source, features, d, previous):
    annotations, summary = encode_gru(model, source, features, d)
    state = compute_decoder_initial_state(model, summary, features, d)
    outputs = []
    for embedded in fuse_target_embeddings(model, model.target_embedding(previous), features):
        proposal = step_gru(model.first, embedded, state)
        context = compute_context(model.attention, annotations, proposal)
        context = fuse_context(model, context, features, state, proposal)
        state = step_gru(model.second, context, proposal)
        outputs.append(
            model.output(torch.tanh(model.readout(torch.cat([state, context, embedded]))))
        )
    return torch.stack(outputs)


def run_lstm(layer, inputs, hidden):
    cell, states = torch.zeros_like(hidden), []
    for word in inputs:
        gates = layer.weight_ih_l0 @ word + layer.weight_hh_l0 @ hidden
        input_gate, forget_gate, candidate, output_gate = (
            gates + layer.bias_ih_l0 + layer.bias_hh_l0
        ).chunk(4)
        cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
        states.append(hidden := output_gate.sigmoid() * cell.tanh())
    return torch.stack(states)


def encode_lstm(model, source, features, d):
    words = fuse_source_embeddings(model, model.source_embedding(source), features, d)
    starts = compute_encoder_initial_states(model, d, words.new_zeros(model.settings.hidden // 2))
    forwards = run_lstm(model.forwards, words, starts[0])
    backwards = run_lstm(model.backwards, words.flip(0), starts[1]).flip(0)
    annotations = fuse_annotations(model, torch.cat([forwards, backwards], 1), features)
    return annotations, torch.cat([backwards[0], forwards[-1]])


def compute_lstm_logits(model, source, features, d, previous):
    annotations, summary = encode_lstm(model, source, features, d)
    start = compute_decoder_initial_state(model, summary, features, d)
    targets, outputs = fuse_target_embeddings(model, model.target_embedding(previous), features), []
    for state in run_lstm(model.decoder, targets, start):
        context = (annotations @ model.key.weight.T @ state).softmax(0) @ annotations
        outputs.append(model.output(torch.tanh(model.readout(torch.cat([state, context])))))
    return torch.stack(outputs)


def compute_summed_loss(model, examples, smoothing):
    total = 0
    for row, (source, target) in enumerate(zip(examples.sources, examples.targets, strict=True)):
        features = None if examples.features is None else examples.features[row]
        logits = compute_logits(model, source, features, [START, *target])
        expected_ids = torch.tensor([*target, END])
        total = total + cross_entropy(
            logits, expected_ids, label_smoothing=smoothing, reduction="sum"
        )
    return total


def compute_imagination_terms(model, examples, margin):
    """Each α − cos(q̂, q) + cos(q̂, q′), before the max with 0."""
    images = (torch.as_tensor(examples.features) - model.image_mean) / model.image_scale
    terms = []
    for source, own in zip(examples.sources, images, strict=True):
        mean_state = compute_annotations(model, source).mean(0)
        predicted = torch.tanh(model.fusion.predict.weight @ mean_state)
        for other in images:
            if not (own.isnan().any() or other.isnan().any() or torch.equal(own, other)):
                own_cosine, cosine = (cosine_similarity(predicted, x, 0) for x in (own, other))
                terms.append(margin - own_cosine + cosine)
    return torch.stack(terms)


def compute_zerommt_logits(model, source, features, previous):
    """`model.network` has the adapters, and runs through the library's own `forward`."""
    fusion, encoder = model.fusion, model.network.get_encoder()
    q = (torch.as_tensor(features) - model.image_mean) / model.image_scale
    v = fusion.norm(torch.relu(fusion.project(q))) + fusion.modality
    words = encoder.embed_tokens(torch.tensor(source)) * getattr(encoder, "embed_scale", 1)
    states = encoder(inputs_embeds=torch.cat([v[None], words])[None]).last_hidden_state
    return model.network(
        encoder_outputs=(states[:, 1:],), decoder_input_ids=torch.tensor([previous])
    ).logits[0]


def compute_frozen_logits(network, source, previous):
    with torch.no_grad():
        return network(torch.tensor([source]), decoder_input_ids=torch.tensor([previous])).logits[0]


def compute_zerommt_loss(model, frozen_network, examples, masked_sources, kl_weight, smoothing):
    total, (_, _, start_id, end_id) = 0, examples.special_tokens
    for source, masked, target, features in zip(
        examples.sources, masked_sources, examples.targets, examples.features, strict=True
    ):
        previous, expected_ids = [start_id, *target], torch.tensor([*target, end_id])
        logits = compute_zerommt_logits(model, masked, features, previous)
        total += cross_entropy(logits, expected_ids, label_smoothing=smoothing, reduction="sum")
        frozen = compute_frozen_logits(frozen_network, source, previous).softmax(-1)
        adapted = compute_zerommt_logits(model, source, features, previous).softmax(-1)
        total += kl_weight * (frozen * (frozen / adapted).log()).sum()
    return total
