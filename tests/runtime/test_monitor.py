from aiocomm._runtime import monitor


def test_a_finalizer_reaches_the_monitor_from_a_thread_that_was_about_to_start_it():
    running = monitor.loop()
    with monitor.loop.__self__._starting:
        assert monitor.loop() is running
