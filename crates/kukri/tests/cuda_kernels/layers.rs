pub fn uses() -> Vec<(String, Vec<kukri::cuda::kernels::Kernel>)> {
    Vec::new()
}
