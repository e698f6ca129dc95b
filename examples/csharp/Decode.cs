// A decode step on the CPU, through P/Invoke. `run` builds it.
using System;
using System.Linq;
using System.Runtime.InteropServices;

unsafe struct Tensor {
  public void* Data;
  public int Type, Rank;
  public fixed long Shape[6];  // on one line, Mono would swap these two
  public fixed long Strides[6];
}

unsafe struct Call {
  public int DeviceType, DeviceOrdinal;
  public void* Stream, Workspace;
  public ulong WorkspaceBytes;
  public void* Options;
}

// A sized struct may stop early: the fields after these count as zero.
struct AttentionArgs {
  public ulong StructSize;
  public Call Call;
  public Tensor Q, K, V, Out;
}

unsafe struct Plan {
  public ulong StructSize;
  public sbyte* Explanation;
  public ulong ExplanationBytes, WorkspaceBytes;
  public sbyte* Fallback;
  public fixed sbyte Kernel[124];
  public int Tier;
}

static unsafe class Decode {
  const string Library = "libfatattn.so.1";
  const int F32 = 1, DeviceCpu = 1;
  const int Heads = 8, Keys = 300, Dim = 64;  // with one KV head

  [DllImport(Library)] static extern int fatattn_attention_query(AttentionArgs* args, Plan* plan);
  [DllImport(Library)] static extern int fatattn_attention(AttentionArgs* args);
  [DllImport(Library)] static extern sbyte* fatattn_last_error();

  static void Check(int status) {
    if (status != 0) throw new InvalidOperationException(new string(fatattn_last_error()));
  }

  static Tensor Tokens(float* data, long count, long heads) {
    var tensor = new Tensor { Data = data, Type = F32, Rank = 4 };
    long[] shape = { 1, count, heads, Dim }, strides = { 0, 4 * Dim * heads, 4 * Dim, 4 };
    Marshal.Copy(shape, 0, (IntPtr)tensor.Shape, 4);
    Marshal.Copy(strides, 0, (IntPtr)tensor.Strides, 4);
    return tensor;
  }

  static string Attend(float[] q, float[] k, float[] v, float[] output) {
    fixed (float* qData = q, kData = k, vData = v, outData = output) {
      var args = new AttentionArgs {
        StructSize = (ulong)sizeof(AttentionArgs), Call = new Call { DeviceType = DeviceCpu },
        Q = Tokens(qData, 1, Heads), K = Tokens(kData, Keys, 1), V = Tokens(vData, Keys, 1),
        Out = Tokens(outData, 1, Heads),
      };
      var plan = new Plan { StructSize = (ulong)sizeof(Plan) };
      Check(fatattn_attention_query(&args, &plan));
      args.Call.Workspace = (void*)Marshal.AllocHGlobal((IntPtr)(long)plan.WorkspaceBytes);
      args.Call.WorkspaceBytes = plan.WorkspaceBytes;
      int status = fatattn_attention(&args);
      Marshal.FreeHGlobal((IntPtr)args.Call.Workspace);
      Check(status);
      return new string(plan.Kernel);
    }
  }

  static int Main() {
    var random = new Random(1);
    Func<int, float[]> rows = count =>
        Enumerable.Range(0, count * Dim).Select(_ => (float)random.NextDouble() * 4 - 2).ToArray();
    float[] q = rows(Heads), k = rows(Keys), v = rows(Keys);
    float[] output = Enumerable.Repeat(float.NaN, Heads * Dim).ToArray();
    string kernel = Attend(q, k, v, output);

    var channels = Enumerable.Range(0, Dim);
    bool isRight = Enumerable.Range(0, Heads).All(head => {
      double[] weights = Enumerable.Range(0, Keys)
          .Select(key => channels.Sum(i => (double)q[head * Dim + i] * k[key * Dim + i]))
          .Select(dot => Math.Exp(dot / Math.Sqrt(Dim))).ToArray();
      return channels.All(i => {
        double sum = weights.Select((weight, key) => weight * v[key * Dim + i]).Sum();
        return Math.Abs(output[head * Dim + i] - sum / weights.Sum()) < 1e-4;
      });
    });
    Console.WriteLine(kernel + (isRight ? ": right" : ": WRONG"));
    return isRight ? 0 : 1;
  }
}
