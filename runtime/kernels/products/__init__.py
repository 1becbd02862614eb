"""Matrix products, in a form for each height. No form keeps a packed copy of a weight between calls."""

from __future__ import annotations

from torch_disc.kernel_specs import Height, Product
from torch_disc.runtime.kernels.kernel import Kernel
from torch_disc.runtime.kernels.products import short, tall, thin
from torch_disc.runtime.kernels.quantized import in_pairs


def write_product(k: Kernel, product: Product) -> None:
    product = in_pairs(product) if product.is_integer else product
    if product.height == Height.THIN and thin.fits(product):
        thin.write(k, product)
    elif product.height == Height.SHORT and short.fits(k.processor, product):
        short.write(k, product)
    else:
        tall.write(k, product)
