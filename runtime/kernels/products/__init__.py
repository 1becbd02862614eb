"""Matrix products, in a form for each height. No form keeps a packed copy of a weight between calls."""

from __future__ import annotations

from torch_disc.kernel_specs import Height, Product
from torch_disc.runtime.kernels.kernel import Kernel
from torch_disc.runtime.kernels.pairs import in_pairs
from torch_disc.runtime.kernels.products import short, tall, thin


def write_product(k: Kernel, product: Product) -> None:
    product = in_pairs(product, k.processor)
    if product.height == Height.THIN and thin.fits(product):
        thin.write(k, product)
    elif product.height == Height.SHORT and short.fits(k.processor, product):
        short.write(k, product)
    else:
        tall.write(k, product)
