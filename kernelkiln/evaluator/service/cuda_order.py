"""A script that prints the UUID of each GPU, in the order in which CUDA numbers them."""

import uuid

from cuda.bindings import driver

if __name__ == "__main__":
    driver.cuInit(0)
    for number in range(driver.cuDeviceGetCount()[1] or 0):
        print(f"GPU-{uuid.UUID(bytes=driver.cuDeviceGetUuid(number)[1].bytes)}")
