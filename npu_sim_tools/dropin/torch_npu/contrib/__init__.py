"""The one part of torch_npu.contrib that is simulated is `transfer_to_npu`."""
