; What `semaphores.ll` needs on macOS, whose own `sem_init` always fails. Operation 1 is UL_COMPARE_AND_WAIT.

declare i32 @__ulock_wait(i32, ptr, i64, i32)
declare i32 @__ulock_wake(i32, ptr, i64)

define internal void @sleep_while_zero(ptr %word) nounwind {
  call i32 @__ulock_wait(i32 1, ptr %word, i64 0, i32 0)
  ret void
}

define internal void @wake_sleeper(ptr %word) nounwind {
  call i32 @__ulock_wake(i32 1, ptr %word, i64 0)
  ret void
}
