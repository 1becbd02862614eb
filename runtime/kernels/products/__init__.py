"""Matrix products, in a form for each height. No form keeps a packed copy of a weight between calls."""

from __future__ import annotations

from torch_disc.kernel_specs import Height, Product
from torch_disc.runtime.kernels.kernel import Kernel
from torch_disc.runtime.kernels.pairs import in_pairs
from torch_disc.runtime.kernels.products import on_amx, short, tall, thin


def write_product(k: Kernel, product: Product) -> None:
    if on_amx.fits(k.processor, product):
        on_amx.OnAmx(k, product).write()
        return
    product = in_pairs(product, k.processor)
    if product.height == Height.THIN and thin.fits(product):
        thin.write(k, product)
    elif product.height == Height.SHORT and short.fits(k.processor, product):
        short.write(k, product)
    else:
        tall.Tall(k, product).write()
