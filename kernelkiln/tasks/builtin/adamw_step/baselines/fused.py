"""What torch.optim.AdamW(fused=True) runs."""

import kernelkiln_task
from torch.optim.adamw import adamw


class Model(kernelkiln_task.Model):
    def forward(self, params, grads, exp_avgs, exp_avg_sqs, step, lr):
        # torch counts each tensor's steps apart, and adds one to each count.
        steps = step.repeat(len(params))
        settings = {"beta1": self.betas[0], "beta2": self.betas[1], "eps": self.eps, "weight_decay": self.weight_decay}
        tensors = params, grads, exp_avgs, exp_avg_sqs, [], list(steps.unbind())
        adamw(*tensors, fused=True, amsgrad=False, maximize=False, lr=lr, **settings)
        step += 1
