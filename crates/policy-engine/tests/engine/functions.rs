//! The custom JMESPath functions, and the standard ones that override the library's behaviour.

use palisade_policy_engine::{Expression, ExpressionError, Json};

fn evaluate(code: &str) -> Result<String, ExpressionError> {
    let input: Json = serde_json::from_str("[1, 2, 3]").unwrap();
    Ok(Expression::parse(code)?.search(&input)?.to_string())
}

fn for_each_case(cases: &str, check: impl Fn(&str, &str)) {
    for case in cases.trim().lines() {
        let (code, expected) = case.split_once(" => ").unwrap();
        check(code.trim(), expected);
    }
}

#[test]
fn functions_return_expected_results() {
    let cases = r#"
        avg(`[]`) => null
        avg(@) => 2
        sum(`[]`) => 0
        ceil(`1.2`) => 2
        [to_number('[1]'), to_number('true'), to_number('1.5')] => [null,null,1.5]
        @[1::2147483647] => [2]
        @[::-2147483647] => [3]
        join('-', ['a', 'b']) => "a-b"
        [compare('a', 'b'), equal_fold('Go', 'gO')] => [-1,true]
        [replace('aaa', 'a', 'b', `2`), replace('aa', 'a', 'b', `-1`), replace_all('aa', 'a', '')] => ["bba","bb",""]
        [to_upper('a'), to_lower('A'), trim('-_a-', '_-'), trim_prefix('vv1', 'v')] => ["A","a","a","v1"]
        [split('a,,b', ','), split('ab', ''), truncate('héllo', `2`)] => [["a","","b"],["a","b"],"hé"]
        [path_canonicalize('/../a//b/../c/'), path_canonicalize('a/../..')] => ["/a/c",".."]
        [pattern_match('a*', 'ab'), to_boolean('True')] => [true,true]
        [base64_encode('hi'), base64_decode('aGk=')] => ["aGk=","hi"]
        [regex_match('^[\w-]+\d$', 'a-1'), regex_match('^\d$', '٣'), regex_match('^8', `80`)] => [true,false,true]
        regex_replace_all('(\w+):(.*)', 'a:b', '${2}=$1') => "b=a"
        regex_replace_all_literal('a', 'ab', '$0') => "$0b"
        [add(`1`, `2.5`), add('1Gi', '512Mi'), add('1h', '30m'), subtract('1', '250m')] => [3.5,"1536Mi","1h30m0s","750m"]
        [multiply('100m', `3`), multiply(`1.5`, '1h'), divide('1Gi', '256Mi'), divide('1Gi', `4`)] => ["300m","1h30m0s",4,"256Mi"]
        [multiply('500m', `2`), divide('500m', `2`), add('500m', '1')] => ["1","250m","1500m"]
        [modulo(`7`, `4`), round(`3.14159`, `2`), sum(['1Gi', '1Gi'])] => [3,3.14,"2Gi"]
        [semver_compare('1.5.0', '>=1.2.0 <2.0.0'), semver_compare('3.1.0', '< 2.0.0 || 3.x')] => [true,true]
        [semver_compare('1.5.0', '!1.5.0'), semver_compare('latest', '>0.1.0')] => [false,false]
        parse_json('{"a": [1]}').a => [1]
        items(`{"b": 1, "a": 2}`, 'k', 'v') => [{"k":"a","v":2},{"k":"b","v":1}]
        [lookup(@, `1`), lookup(@, `-1`), lookup(`{"a.b": 1}`, 'a.b')] => [2,null,1]
        object_from_lists(['a', 'b'], `[1]`) => {"a":1,"b":null}
        label_match(`{"a": "1"}`, `{"a": "1", "b": "2"}`) => true
        time_add('2026-01-31T23:00:00+02:00', '2h') => "2026-02-01T01:00:00+02:00"
        time_utc('2026-01-01T01:00:00+02:00') => "2025-12-31T23:00:00Z"
        time_diff('2026-01-01T00:00:00Z', '2026-01-02T00:30:00Z') => "24h30m0s"
        time_since('2006-01-02', '2026-01-01', '2026-01-03') => "48h0m0s"
        time_parse('Mon Jan 02 2006 15:04:05 -0700', 'Fri Jun 22 2018 17:45:00 +0100') => "2018-06-22T17:45:00+01:00"
        time_parse('2006-01-02T15:04:05.000Z', '2026-01-02T03:04:05.123Z') => "2026-01-02T03:04:05Z"
        time_parse('2006-01-02T15:04:05.999999999Z07:00', '2026-01-02T03:04:05Z') => "2026-01-02T03:04:05Z"
        time_parse('1702691171', '86400') => "1970-01-02T00:00:00Z"
        time_truncate('2026-01-01T17:37:00Z', '2h') => "2026-01-01T16:00:00Z"
        time_to_cron('2026-02-01T09:05:00Z') => "5 9 1 2 0"
        time_between(time_now_utc(), '2020-01-01T00:00:00Z', '9000-01-01T00:00:00Z') => true
        [time_before(time_now(), '2020-01-01T00:00:00Z'), time_after(time_now(), '2020-01-01T00:00:00Z')] => [false,true]
    "#;
    for_each_case(cases, |code, expected| {
        assert_eq!(evaluate(code).as_deref(), Ok(expected), "{code}")
    });
}

#[test]
fn invalid_call_error_names_the_function() {
    let cases = r"
        nope(@) => unknown function nope
        `false` && length(@, @) => length(): invalid arity: expected 1 arguments, found 2
        split('a') => split(): invalid arity
        abs('a') => abs(): invalid type: argument 1 must be number, not string
        to_array(&a) => take a &
        @[::0] => invalid value
        @[99999999999] => syntax error
        divide(`1`, `0`) => divide()
        modulo('1Gi', '0') => division by zero
        multiply(`1e308`, `10`) => multiply()
        multiply('8Ei', `1e30`) => out of range
        sum(`[1e308, 1e308]`) => sum()
        add('1Gi', '1h') => units are incompatible
        regex_match('(', 'a') => unclosed group
        semver_compare('1.0.0', '~1') => not a range
        time_add('9999-12-30T00:00:00Z', '999999h') => out of range
    ";
    for_each_case(cases, |code, expected| {
        let error = evaluate(code).unwrap_err().to_string();
        assert!(error.contains(expected), "{code}: {error}");
    });
}
