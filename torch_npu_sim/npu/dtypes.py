"""The numbers by which torch_npu's ops name a dtype: CANN's id plus 256."""

import enum

import torch

unsupported_dtype = [torch.quint8, torch.quint4x2, torch.quint2x4, torch.qint32, torch.qint8]


class DType(enum.IntEnum):
    float32 = 256
    float16 = 257
    int8 = 258
    int32 = 259
    uint8 = 260
    int16 = 262
    uint16 = 263
    uint32 = 264
    int64 = 265
    uint64 = 266
    float64 = 267
    bool = 268
    complex64 = 272
    complex128 = 273
    bfloat16 = 283
    int4 = 285
    uint1 = 286
    complex32 = 289
    hifloat8 = 290
    float8_e5m2 = 291
    float8_e4m3fn = 292
    float8_e8m0fnu = 293
    float6_e3m2 = 294
    float6_e2m3 = 295
    float4_e2m1fn_x2 = 296
    float4_e1m2fn_x2 = 297
