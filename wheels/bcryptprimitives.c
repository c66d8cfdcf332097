// Libraries written in Rust, such as safetensors, take random bytes from this DLL, which Wine 8 lacks.
unsigned char SystemFunction036(void* buffer, unsigned size);  // RtlGenRandom

__declspec(dllexport) int ProcessPrng(void* buffer, unsigned long long size) {
  return SystemFunction036(buffer, (unsigned)size);
}
