"""A recipe as PyTorch trains it in float64, from PyTorch's own layers, losses, optimisers and schedulers."""

import numpy as np
import torch
from msgspec.structs import replace
from torch.nn import functional
from torch.optim import lr_scheduler

import ranvier
from ranvier.backends.reference.executor import decode, noise, sample
from ranvier.plan.operations import Noise, Sample
from ranvier.plan.samples import SparseRows
from ranvier.preprocessing.shapes import feature_set
from tests.backends.cases import plan_of

torch.set_num_threads(1)

ACTIVATIONS = {
    "identity": lambda z: z,
    "relu": torch.relu,
    "crelu": lambda z: functional.hardtanh(z, 0, 1),
    "screlu": lambda z: functional.hardtanh(z, 0, 1).square(),
    "hard-gelu": lambda z: functional.hardswish(3 * z) / 3,
    "square": torch.square,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


def double(array):
    return torch.tensor(array, dtype=torch.float64)


def scheduled(value, steps, steps_per_epoch):
    """A number or a schedule at each step of a run."""
    if isinstance(value, int | float):
        return np.full(steps, float(value))

    def follow(start, scheduler_class, every=1, **options):
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=start)
        scheduler, values = scheduler_class(optimizer, **options), []
        for step in range(1, steps + 1):
            values.append(scheduler.get_last_lr()[0])
            optimizer.step()
            if step % every == 0:
                scheduler.step()
        return np.array(values)

    match value:
        case ranvier.ConstantSchedule():
            curve = np.full(steps, value.start)
        case ranvier.StepSchedule():
            size = round(value.every_epochs * steps_per_epoch)
            curve = follow(value.start, lr_scheduler.StepLR, step_size=size, gamma=value.factor)
        case ranvier.ExponentialSchedule():
            curve = follow(value.start, lr_scheduler.ExponentialLR, steps_per_epoch, gamma=value.factor)
        case ranvier.CosineSchedule():
            length = round(value.epochs * steps_per_epoch) if value.epochs else steps
            curve = follow(value.start, lr_scheduler.CosineAnnealingLR, T_max=length, eta_min=value.end)
            curve[length:] = value.end  # PyTorch's wave would rise again
        case ranvier.LinearSchedule():
            curve = np.linspace(value.start, value.end, steps, endpoint=False)
    if warmup := value.warmup_steps:
        curve = curve * follow(1.0, lr_scheduler.LinearLR, start_factor=1 / warmup, total_iters=warmup - 1)
    return curve


def view_counts(recipe):
    """How many views each layer's result has."""
    views = {"input": 2 if feature_set(recipe.input) else 1}
    for name, layer in zip(recipe.layer_names, recipe.layers, strict=True):
        source = layer.inputs[0] if layer.inputs else [*views][-1]
        views[name] = (
            1 if isinstance(layer, ranvier.Dense | ranvier.Slice | ranvier.Concat) else views[source]
        )
    return views


def bucket_of(layer, records):
    """The published rules for eight buckets, from the records' occupied squares."""
    assert layer.buckets == 8
    pieces = np.unpackbits(records[:, :8], axis=1).sum(axis=1, dtype=np.int64)
    return (pieces - {"bullet": 2, "stockfish": 1}[layer.rule]) // 4


class Network:
    def __init__(self, recipe, weights, steps=1, steps_per_epoch=1):
        self.recipe, self.steps = recipe, 0
        self.tensors = {name: double(tensor) for name, tensor in weights.items()}
        self._scheduled = lambda value: scheduled(value, steps, steps_per_epoch)
        self._used_rows, self._optimizers = {}, {}
        for name, layer in zip(recipe.layer_names, recipe.layers, strict=True):
            for key in (
                f"{name}.weights",
                f"{name}.scale",
                f"{name}.bias",
                f"{name}.gain",
                f"{name}.vectors",
            ):
                if key in self.tensors and not layer.frozen:
                    settings = replace(recipe.optimizer, **layer.optimizer or {})
                    rates = self._scheduled(settings.learning_rate)
                    self._optimizers[key] = Optimizer(self.tensors[key].requires_grad_(), settings, rates)
        self._noise_keys = [op.key for op in plan_of(recipe).operations if isinstance(op, Noise)]

    def outputs(self, samples, rows, training=False):
        keys, self._used_rows = iter(self._noise_keys), {}
        words = (
            samples.inputs[rows].view("<u4") if isinstance(self.recipe.input, ranvier.WordsInput) else None
        )
        outputs = self._scores(samples, rows, words, keys, training)
        if not isinstance(self.recipe.loss, ranvier.Ranking):
            return outputs
        (sampling,) = (op for op in plan_of(self.recipe, training).operations if isinstance(op, Sample))
        corrupted = words.copy()
        corrupted[:, [words.shape[1] // 2]] = sample(sampling, (self.steps + 1) * training, words)
        return torch.cat([outputs, self._scores(samples, rows, corrupted, keys, training)], dim=1)

    def _scores(self, samples, rows, words, keys, training):
        named = {"input": None}
        if isinstance(self.recipe.input, ranvier.DenseInput):
            named["input"] = double(samples.inputs[rows]) * self.recipe.input.scale
        out, views = named["input"], view_counts(self.recipe)
        for name, layer in zip(self.recipe.layer_names, self.recipe.layers, strict=True):
            given = [named[source] for source in layer.inputs] if layer.inputs else [out]
            weights, bias = self.tensors.get(f"{name}.weights"), self.tensors.get(f"{name}.bias")
            match layer:
                case ranvier.Dense():
                    if layer.gain_rate:
                        given = [given[0] * (1 + layer.gain_rate * self.tensors[f"{name}.gain"])]
                    out = ACTIVATIONS[layer.activation](functional.linear(*given, weights.T, bias))
                case ranvier.Sparse():
                    sums = self._view_sums(f"{name}.weights", layer, samples.inputs, rows)
                    out = torch.cat([each if bias is None else each + bias for each in sums], dim=1)
                    out = ACTIVATIONS[layer.activation](out)
                case ranvier.Embedding():
                    used = self._used_rows.get(f"{name}.weights", np.empty(0, int))
                    self._used_rows[f"{name}.weights"] = np.append(used, words)
                    out = functional.embedding(torch.tensor(words.astype(int)), weights).flatten(1)
                case ranvier.Sampled():
                    out = functional.linear(*given, self.tensors[f"{name}.vectors"]) - np.log(layer.units)
                case ranvier.LayerNorm():
                    out = functional.layer_norm(*given, bias.shape, self.tensors[f"{name}.scale"], bias)
                    out = ACTIVATIONS[layer.activation](out)
                case ranvier.Dropout():
                    out = given[0]
                    if training:
                        rate = self._scheduled(layer.rate)[self.steps]
                        kept = noise(next(keys), self.steps + 1, *out.shape) >= rate
                        out = out * double(kept) / (1 - rate)
                case ranvier.Slice():
                    out = given[0][:, layer.start : layer.stop]
                case ranvier.Concat():
                    out = torch.cat(given, dim=1)
                case ranvier.Add():
                    out = torch.add(*given)
                case ranvier.Multiply():
                    out = torch.mul(*given)
                case ranvier.Scale():
                    out = ACTIVATIONS[layer.activation](given[0] * layer.factor)
                case ranvier.Pairwise():
                    out = given[0].reshape(len(rows), views[name], 2, -1).prod(dim=2).flatten(1)
                case ranvier.Bucket():
                    runs = given[0].reshape(len(rows), views[name], layer.buckets, -1)
                    out = runs[np.arange(len(rows)), :, bucket_of(layer, samples.inputs[rows])].flatten(1)
            named[name] = out
        return out

    def _view_sums(self, name, layer, inputs, rows):
        values = None
        if isinstance(inputs, SparseRows):
            entries = [np.arange(inputs.starts[row], inputs.starts[row + 1]) for row in rows]
            views = [[inputs.indices[own] for own in entries]]
            values = None if inputs.values is None else double(inputs.values[np.concatenate(entries)])
        else:
            lists = [decode(feature_set(self.recipe.input), inputs[row]) for row in rows]
            views = [[each[:, view] for each in lists] for view in (0, 1)]
        if layer.factorize:
            # Mirrored HalfKP: after the 32 x 640 real rows, one for each piece and square, whatever the king.
            views = [[np.append(bag, 32 * 640 + bag % 640) for bag in bags] for bags in views]
        self._used_rows[name] = np.concatenate([bag for bags in views for bag in bags])
        for bags in views:
            indices = torch.tensor(np.concatenate(bags), dtype=torch.int64)
            offsets = torch.tensor(np.cumsum([0, *map(len, bags[:-1])]))
            yield functional.embedding_bag(
                indices, self.tensors[name], offsets, mode="sum", per_sample_weights=values
            )

    def sample_losses(self, outputs, targets):
        loss, targets = self.recipe.loss, double(targets)
        match loss:
            case ranvier.SquaredError():
                return functional.mse_loss(outputs, targets, reduction="none").sum(dim=1)
            case ranvier.AbsoluteError():
                return functional.l1_loss(outputs, targets, reduction="none").sum(dim=1)
            case ranvier.Quantile():
                errors = targets - outputs
                return torch.maximum(loss.quantile * errors, (loss.quantile - 1) * errors).sum(dim=1)
            case ranvier.Poisson():
                least = targets - torch.xlogy(targets, targets)
                return (functional.poisson_nll_loss(outputs, targets, reduction="none") - least).sum(dim=1)
            case ranvier.BinaryCrossEntropy():
                return functional.binary_cross_entropy_with_logits(outputs, targets, reduction="none").sum(1)
            case ranvier.SoftmaxCrossEntropy():
                wanted = targets[:, 0].long() if targets.shape[1] == 1 else targets
                return functional.cross_entropy(outputs, wanted, reduction="none")
            case ranvier.Ranking():
                h = functional.margin_ranking_loss(*outputs.T, targets[:, 0], loss.margin, reduction="none")
                return h.square() / 2 if loss.squared else h
            case ranvier.ScoreResult():
                share = self._scheduled(loss.result_weight)[self.steps]

                def points(x, offset, scale):
                    return (
                        1 + torch.sigmoid((x - offset) / scale) - torch.sigmoid((-x - offset) / scale)
                    ) / 2

                offset = loss.offset if loss.teacher_offset is None else loss.teacher_offset
                teacher = points(targets[:, 0], offset, loss.teacher_scale or loss.scale)
                wanted = torch.lerp(teacher, targets[:, 1], share)
                error = points(outputs[:, 0] * loss.scale, loss.offset, loss.scale) - wanted
                return error.abs().pow(loss.exponent) * (1 + loss.asymmetry * (error > 0).double())

    def _sampled_losses(self, outputs, targets):
        (draw,) = (op for op in plan_of(self.recipe).operations if isinstance(op, Sample))
        negatives, labels = sample(draw, self.steps + 1, np.empty((len(targets), 0))), targets.astype(int)
        candidates, count = np.hstack([labels.clip(0), negatives]), labels.shape[1]
        self._used_rows[f"{self.recipe.layer_names[-1]}.vectors"] = candidates.ravel()
        draws = double(negatives.shape[1] * draw.measure_chance(candidates))
        scores = outputs.gather(1, torch.tensor(candidates)) - draws.log()
        if isinstance(self.recipe.loss, ranvier.SoftmaxCrossEntropy):
            floor = outputs.gather(1, torch.tensor(labels)) + np.log(0.05)
            return -functional.log_softmax(torch.cat([floor, scores[:, 1:]], dim=1), dim=1)[:, 0]
        own = draws[:, :count] * functional.logsigmoid(-scores[:, :count]) - functional.logsigmoid(
            scores[:, :count]
        )
        return (own * double(labels >= 0)).sum(1) - functional.logsigmoid(-scores[:, count:]).sum(1)

    def step(self, samples, rows):
        """Returns the batch's loss, and leaves the gradients on the tensors."""
        judge = (
            self._sampled_losses
            if isinstance(self.recipe.layers[-1], ranvier.Sampled)
            else self.sample_losses
        )
        losses = judge(self.outputs(samples, rows, training=True), samples.targets[rows])
        weights = double(np.ones(len(rows)) if samples.weights is None else samples.weights[rows])
        loss = losses @ weights / weights.sum()
        for tensor in self.tensors.values():
            tensor.grad = None
        squares = [
            optimizer.settings.l2_penalty / 2 * self.tensors[name].square().sum()
            for name, optimizer in self._optimizers.items()
            if name.endswith(".weights")
        ]
        (loss + sum(squares) / weights.sum()).backward()
        lazy = self.recipe.optimizer.sparse_updates == "lazy"
        for name, optimizer in self._optimizers.items():
            optimizer.step(
                self.steps,
                self._used_rows.get(name) if lazy else None,
                name in self._used_rows,
                self.recipe.compensate_momentum is not False,
            )
        self.steps += 1
        return loss.item()


class Optimizer:
    """One of `torch.optim`'s for one tensor, and what Ranvier documents as different from it."""

    def __init__(self, tensor, settings, rates):
        self._tensor, self.settings, self._rates = tensor, settings, rates
        decay, self._last_steps = settings.weight_decay, np.full(len(tensor), -1)
        if isinstance(settings, ranvier.Adam):
            betas = (settings.beta1, settings.beta2)
            self._torch = torch.optim.AdamW([tensor], betas=betas, eps=settings.epsilon, weight_decay=decay)
            if not settings.bias_correction:
                # So late in a run, both corrections are 1.
                moments = {name: torch.zeros_like(tensor) for name in ("exp_avg", "exp_avg_sq")}
                self._torch.state[tensor] = {"step": double(1e9), **moments}
        elif settings.momentum:
            self._torch = torch.optim.SGD([tensor], momentum=settings.momentum, nesterov=settings.nesterov)
        else:
            self._torch = torch.optim.SGD([tensor], weight_decay=decay)

    @torch.no_grad()
    def step(self, step, lazy_rows, is_table, compensates):
        tensor, settings, rate = self._tensor, self.settings, self._rates[step]
        decayed, gradient = tensor * (1 - rate * settings.weight_decay), tensor.grad
        self._torch.param_groups[0]["lr"] = rate
        if isinstance(settings, ranvier.SGD) and settings.momentum:
            tensor.copy_(decayed)  # PyTorch's decay would pass through the velocity
            if np.ptp(self._rates):  # and its velocity does not hold the rate
                tensor.grad, self._torch.param_groups[0]["lr"] = gradient * rate, 1.0
        self._torch.step()
        tensor.grad = gradient
        if is_table:
            tiers = sorted(settings.row_rates)
            factors = [
                next((f for stop, f in tiers if row < stop), 1) for row in range(len(tensor) * bool(tiers))
            ]
            tensor.copy_(torch.lerp(decayed, tensor, double(factors)[:, None]) if tiers else tensor)
        if lazy_rows is not None and compensates:
            self._make_up_momentum(step, lazy_rows, decayed, rate)
        if settings.clip_weights:
            tensor.clamp_(-settings.clip_weights, settings.clip_weights)
        if lazy_rows is not None:
            # A lazy update is the dense one, except that rows outside the batch only decay.
            decayed[lazy_rows] = tensor[lazy_rows]
            tensor.copy_(decayed)

    def _make_up_momentum(self, step, rows, decayed, rate):
        """A row also makes the moves that its momentum would make in as many steps as it has just missed."""
        settings, move = self.settings, self._tensor - decayed
        beta = settings.beta1 if isinstance(settings, ranvier.Adam) else settings.momentum
        if getattr(settings, "nesterov", False):
            velocity = self._torch.state[self._tensor]["momentum_buffer"]
            move = -beta * velocity * (1 if np.ptp(self._rates) else rate)
        shares = [sum(beta**later for later in range(1, step - last)) for last in self._last_steps]
        self._tensor += move * double(shares)[:, None]
        self._last_steps[rows] = step
