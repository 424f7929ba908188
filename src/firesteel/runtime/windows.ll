; The POSIX functions that the scheduler and generated code call, for Windows. `posix_f` is supplied for `f`.

declare ptr @_aligned_malloc(i64, i64)
declare void @_aligned_free(ptr)
declare i32 @FlsAlloc(ptr)
declare ptr @FlsGetValue(i32)
declare i32 @FlsSetValue(i32, ptr)
declare ptr @CreateThread(ptr, i64, ptr, ptr, i32, ptr)
declare ptr @CreateEventW(ptr, i32, i32, ptr)
declare i32 @SetEvent(ptr)
declare i32 @WaitForMultipleObjects(i32, ptr, i32, i32)
declare i32 @CloseHandle(ptr)
declare i32 @SwitchToThread()
declare i32 @WaitOnAddress(ptr, ptr, i64, i32)
declare void @WakeByAddressSingle(ptr)
declare i32 @QueryPerformanceCounter(ptr)
declare i32 @QueryPerformanceFrequency(ptr)

; Aligned blocks have their own `free`. So that one `free` serves all, every block is an aligned one.
define ptr @posix_aligned_alloc(i64 %alignment, i64 %size) nounwind {
  %block = call ptr @_aligned_malloc(i64 %size, i64 %alignment)
  ret ptr %block
}

define ptr @posix_malloc(i64 %size) nounwind {
  %block = call ptr @_aligned_malloc(i64 %size, i64 16)
  ret ptr %block
}

define void @posix_free(ptr %block) nounwind {
  call void @_aligned_free(ptr %block)
  ret void
}

; Keys are fiber-local, as only those have destructors.
define i32 @posix_pthread_key_create(ptr %key.at, ptr %destructor) nounwind {
  %key = call i32 @FlsAlloc(ptr %destructor)
  store i32 %key, ptr %key.at
  %failed = icmp eq i32 %key, -1
  %error = select i1 %failed, i32 11, i32 0  ; EAGAIN
  ret i32 %error
}

define ptr @posix_pthread_getspecific(i32 %key) nounwind {
  %value = call ptr @FlsGetValue(i32 %key)
  ret ptr %value
}

define i32 @posix_pthread_setspecific(i32 %key, ptr %value) nounwind {
  call i32 @FlsSetValue(i32 %key, ptr %value)
  ret i32 0
}

%Thread = type {ptr, ptr, ptr, ptr}  ; its handle, an event for "the function has returned", the function, its argument

define i32 @posix_pthread_create(ptr %thread.at, ptr %attributes, ptr %function, ptr %argument) nounwind {
start:
  %thread = call ptr @posix_malloc(i64 32)
  %exhausted = icmp eq ptr %thread, null
  br i1 %exhausted, label %fail, label %describe
describe:
  %event = call ptr @CreateEventW(ptr null, i32 1, i32 0, ptr null)
  %thread.1 = insertvalue %Thread zeroinitializer, ptr %event, 1
  %thread.2 = insertvalue %Thread %thread.1, ptr %function, 2
  %thread.3 = insertvalue %Thread %thread.2, ptr %argument, 3
  store %Thread %thread.3, ptr %thread
  %eventless = icmp eq ptr %event, null
  br i1 %eventless, label %free, label %create
create:
  ; The flag makes the 8 MB of stack a reservation.
  %handle = call ptr @CreateThread(ptr null, i64 8388608, ptr @run, ptr %thread, i32 65536, ptr null)
  %refused = icmp eq ptr %handle, null
  br i1 %refused, label %close, label %done
done:
  store ptr %handle, ptr %thread
  store ptr %thread, ptr %thread.at
  ret i32 0
close:
  call i32 @CloseHandle(ptr %event)
  br label %free
free:
  call void @posix_free(ptr %thread)
  br label %fail
fail:
  ret i32 11
}

define internal i32 @run(ptr %thread.at) nounwind {
  %thread = load %Thread, ptr %thread.at
  %event = extractvalue %Thread %thread, 1
  %function = extractvalue %Thread %thread, 2
  %argument = extractvalue %Thread %thread, 3
  call ptr %function(ptr %argument)
  call i32 @SetEvent(ptr %event)
  ret i32 0
}

; A key's destructor calls this, maybe under a lock that the thread needs in order to end. So the event is enough.
; When the process exits the thread is killed, and only its handle says so.
define i32 @posix_pthread_join(ptr %thread.at, ptr %result) nounwind {
  call i32 @WaitForMultipleObjects(i32 2, ptr %thread.at, i32 0, i32 -1)
  %thread = load %Thread, ptr %thread.at
  %handle = extractvalue %Thread %thread, 0
  %event = extractvalue %Thread %thread, 1
  call i32 @CloseHandle(ptr %handle)
  call i32 @CloseHandle(ptr %event)
  call void @posix_free(ptr %thread.at)
  ret i32 0
}

define i32 @posix_sched_yield() nounwind {
  call i32 @SwitchToThread()
  ret i32 0
}

; Every clock is the monotonic one.
define i32 @posix_clock_gettime(i32 %clock, ptr %time) nounwind {
  %fraction.at = getelementptr i64, ptr %time, i64 1
  call i32 @QueryPerformanceCounter(ptr %time)
  call i32 @QueryPerformanceFrequency(ptr %fraction.at)
  %ticks = load i64, ptr %time
  %frequency = load i64, ptr %fraction.at
  %seconds = udiv i64 %ticks, %frequency
  %rest = urem i64 %ticks, %frequency
  %scaled = mul i64 %rest, 1000000000
  %fraction = udiv i64 %scaled, %frequency
  store i64 %seconds, ptr %time
  store i64 %fraction, ptr %fraction.at
  ret i32 0
}

; These two are for `semaphores.ll`.
define internal void @sleep_while_zero(ptr %word) nounwind {
  %zero = alloca i32
  store i32 0, ptr %zero
  call i32 @WaitOnAddress(ptr %word, ptr %zero, i64 4, i32 -1)
  ret void
}

define internal void @wake_sleeper(ptr %word) nounwind {
  call void @WakeByAddressSingle(ptr %word)
  ret void
}
