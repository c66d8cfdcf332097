// Libraries written in Rust, such as safetensors, take random bytes from this DLL, which Wine 8 lacks.
// It uses no C library, which Zig would take two minutes to compile.
unsigned char SystemFunction036(void* buffer, unsigned size);  // RtlGenRandom

__declspec(dllexport) int ProcessPrng(void* buffer, unsigned long long size) {
  return SystemFunction036(buffer, (unsigned)size);
}

int _DllMainCRTStartup(void* module, unsigned reason, void* reserved) { return 1; }
