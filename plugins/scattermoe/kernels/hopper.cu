// The grouped products on wgmma and TMA.
#include "hopper_product.cuh"
#include "products.cuh"

#ifdef IN_FP8
#define KERNEL(name, Product) HOPPER_PRODUCT(name, Layer, InFp8<Product>)
ROW_PRODUCTS(KERNEL)
HOPPER_PRODUCT(moe_weight_gradients, Layer, WeightGradientsInFp8)
#else
#define KERNEL(name, Product) HOPPER_PRODUCT(name, Layer, Product)
ALL_PRODUCTS(KERNEL)
#endif
