// Runs a fused model on moe-fuse's CPU kernels, without Python. docs/install.md shows how to build it.
//
//   run_fused LIBRARY MODEL NUMBER...
//
// The numbers are one token, for a model with one float32 input of shape [tokens, hidden]. Prints its first output.

#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>

static const OrtApi* ort;

static void check(OrtStatus* status) {
  if (status) {
    fprintf(stderr, "error: %s\n", ort->GetErrorMessage(status));
    exit(1);
  }
}

static OrtSession* open_session(const OrtEnv* env, const char* library, const char* model) {
  OrtSessionOptions* options;
  OrtSession* session;
  check(ort->CreateSessionOptions(&options));
  // All that moe-fuse needs. Without this call the model still runs, on its slower function bodies.
  check(ort->RegisterCustomOpsLibrary_V2(options, library));
  check(ort->CreateSession(env, model, options, &session));
  ort->ReleaseSessionOptions(options);
  return session;
}

static OrtValue* parse_token(OrtAllocator* allocator, char** numbers, int count) {
  const int64_t shape[] = {1, count};
  OrtValue* token;
  float* values;
  check(ort->CreateTensorAsOrtValue(allocator, shape, 2, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &token));
  check(ort->GetTensorMutableData(token, (void**)&values));
  for (int i = 0; i < count; ++i) values[i] = strtof(numbers[i], NULL);
  return token;
}

static OrtValue* run(OrtSession* session, OrtAllocator* allocator, const OrtValue* input) {
  char *input_name, *output_name;
  OrtValue* output = NULL;
  check(ort->SessionGetInputName(session, 0, allocator, &input_name));
  check(ort->SessionGetOutputName(session, 0, allocator, &output_name));
  check(ort->Run(session, NULL, (const char**)&input_name, &input, 1, (const char**)&output_name, 1, &output));
  check(ort->AllocatorFree(allocator, input_name));
  check(ort->AllocatorFree(allocator, output_name));
  return output;
}

static void print_floats(OrtValue* tensor) {
  OrtTensorTypeAndShapeInfo* info;
  size_t count;
  float* values;
  check(ort->GetTensorTypeAndShape(tensor, &info));
  check(ort->GetTensorShapeElementCount(info, &count));
  check(ort->GetTensorMutableData(tensor, (void**)&values));
  for (size_t i = 0; i < count; ++i) printf("%.9g\n", values[i]);
  ort->ReleaseTensorTypeAndShapeInfo(info);
}

int main(int argc, char** argv) {
  if (argc < 4) {
    fprintf(stderr, "usage: %s LIBRARY MODEL NUMBER...\n", argv[0]);
    return 2;
  }
  ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
  if (!ort) return 1;  // the library is older than the header, and has said so

  OrtEnv* env;
  OrtAllocator* allocator;
  check(ort->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "run_fused", &env));
  check(ort->GetAllocatorWithDefaultOptions(&allocator));
  OrtSession* session = open_session(env, argv[1], argv[2]);
  OrtValue* input = parse_token(allocator, argv + 3, argc - 3);
  OrtValue* output = run(session, allocator, input);
  print_floats(output);

  ort->ReleaseValue(output);
  ort->ReleaseValue(input);
  ort->ReleaseSession(session);
  ort->ReleaseEnv(env);
  return 0;
}
