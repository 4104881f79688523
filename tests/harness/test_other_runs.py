"""Someone else's test run, on a machine where the plugin happens to be installed."""


def test_without_a_recipe_nothing_is_loaded_or_changed(pytester):
    pytester.makeini("[pytest]\nmarkers =\n  contract: theirs\n  gpu: theirs")
    pytester.makepyfile(
        """
        import sys, pytest

        @pytest.mark.gpu
        @pytest.mark.contract("theirs")
        def test_theirs(request):
            assert not {"torch", "numpy", "scipy", "pydantic", "transformers", "peft"} & set(sys.modules)
            assert {name for name in sys.modules if name.startswith("pytest_qlora")} == {
                f"pytest_qlora{part}" for part in ("", ".api", ".plugin", ".core", ".core.units")
            }
            with pytest.raises(pytest.FixtureLookupError):
                request.getfixturevalue("memory")
        """
    )
    result = pytester.runpytest_subprocess("-m", "gpu", "-v", "--disable-plugin-autoload", "-p", "pytest_qlora.plugin")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["*::test_theirs PASSED*"])
    assert not list(pytester.path.glob("*qlora*"))


def test_ordinary_tests_beside_a_recipe_are_left_alone(pytester):
    pytester.makefile(".toml", qlora="not even TOML")
    pytester.makepyfile("def test_theirs(): pass")
    result = pytester.runpytest_inprocess()
    result.assert_outcomes(passed=1)
    assert not (pytester.path / "qlora-out").exists()


def test_the_gate_without_a_recipe_is_a_usage_error(pytester):
    pytester.makepyfile("def test_theirs(): pass")
    assert pytester.runpytest_inprocess("--qlora-gate").ret == 4
