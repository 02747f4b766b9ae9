import kernelkiln_task

from kernelkiln.runtime import Kernels

kernels = Kernels("kernel.cu")


class ModelNew(kernelkiln_task.Model):
    def forward(self, params, grads, exp_avgs, exp_avg_sqs, step, lr):
        if not all(x.is_contiguous() for x in (*params, *grads, *exp_avgs, *exp_avg_sqs)):
            raise ValueError("The tensors must be contiguous.")
        (beta1, beta2), factors = self.betas, step.new_empty(3)
        kernels.launch("count_step", step, lr, factors, beta1, beta2, self.weight_decay, grid=1, block=1)
        settings = beta1, 1 - beta1, beta2, 1 - beta2, self.eps
        for tensors in zip(params, grads, exp_avgs, exp_avg_sqs, strict=True):
            count = tensors[0].numel()
            kernels.launch("adamw", *tensors, factors, count, *settings, grid=-(-count // 256), block=256)
