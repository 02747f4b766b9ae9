import torch

layers = 12
width = 768
vocabulary = 50257
positions = 1024


class Model(torch.nn.Module):
    def __init__(self, betas, eps, weight_decay):
        super().__init__()
        self.betas, self.eps, self.weight_decay = betas, eps, weight_decay

    def forward(self, params, grads, exp_avgs, exp_avg_sqs, step, lr):
        beta1, beta2 = self.betas
        step += 1
        decay, step_size, correction = 1 - lr * self.weight_decay, lr / (1 - beta1**step), (1 - beta2**step).sqrt()
        for param, grad, exp_avg, exp_avg_sq in zip(params, grads, exp_avgs, exp_avg_sqs, strict=True):
            exp_avg.mul_(beta1).add_(grad, alpha=1 - beta1)
            exp_avg_sq.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
            param.mul_(decay).sub_(step_size * exp_avg / (exp_avg_sq.sqrt() / correction + self.eps))


def gpt2_shapes():
    norm = [(width,), (width,)]
    attention = [(width, 3 * width), (3 * width,), (width, width), (width,)]
    mlp = [(width, 4 * width), (4 * width,), (4 * width, width), (width,)]
    return [(vocabulary, width), (positions, width), *(norm + attention + norm + mlp) * layers, *norm]


def get_inputs():
    shapes = gpt2_shapes()
    return [
        [0.02 * torch.randn(shape) for shape in shapes],
        [1e-3 * torch.randn(shape) for shape in shapes],
        [1e-3 * torch.randn(shape) for shape in shapes],
        [1e-6 * (0.1 + torch.rand(shape)) for shape in shapes],
        torch.randint(0, 50, ()).float(),
        6e-4 * (0.1 + torch.rand(())),
    ]


def get_init_inputs():
    return [(0.9, 0.95), 1e-8, 0.1]
