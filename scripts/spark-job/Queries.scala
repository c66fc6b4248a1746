package org.apache.spark.spillbench

import scala.collection.mutable

import com.fasterxml.jackson.databind.JsonNode
import org.apache.spark.spillbench.Json._
import org.apache.spark.sql.{Column, DataFrame, SparkSession}
import org.apache.spark.sql.expressions.Window
import org.apache.spark.sql.functions._
import org.apache.spark.storage.StorageLevel

/** Converts the `plan::query::Query` of a step into a DataFrame. Spark itself plans the text of a `sql` step. */
class Queries(spark: SparkSession, savedTables: Map[JsonNode, DataFrame]) {
  import Queries._

  private val cachedFrames = mutable.Map.empty[Int, DataFrame]
  private var valueFilterDepth = 0

  def buildFrame(query: JsonNode): DataFrame = {
    def input = buildFrame(query.get("input"))
    def keys = quoteColumns(query.get("keys"))
    def order = getElements(query.get("order")).map(buildSortOrder)
    def buildNamedColumns(field: String, buildColumn: JsonNode => Column) =
      getElements(query.get(field)).map(pair => buildColumn(pair.get(1)).as(pair.get(0).asText))
    def appendColumn(newColumn: Column, name: JsonNode) = input.select(col("*"), newColumn.as(name.asText))

    query.get("node").asText match {
      case "table" if query.get("table").has("files") => Files.readTable(spark, query.at("/table/files"))
      case "table" =>
        savedTables.getOrElse(query, Tables.generateTable(spark, query.get("table"), valueFilterDepth > 0))
      case "sql" => Sql.buildFrame(spark, query, buildFrame)
      case "cached" =>
        val id = query.get("id").asInt
        if (!cachedFrames.contains(id)) {
          val persistedFrame = query.get("level").asText match {
            case "CHECKPOINT" => checkpoint(input)
            case level => input.persist(StorageLevel.fromString(level))
          }
          cachedFrames(id) = persistedFrame
        }
        cachedFrames(id)
      case "select" => input.select(buildNamedColumns("columns", buildExpression): _*)
      case "filter" =>
        val depthIncrement = if (query.at("/condition/compare/left/column").asText == "value") 1 else 0
        valueFilterDepth += depthIncrement
        try input.filter(buildExpression(query.get("condition")))
        finally valueFilterDepth -= depthIncrement
      case "generate" =>
        appendColumn(explode(sequence(lit(0L), buildExpression(query.at("/source/sequence")) - 1L)), query.get("item"))
      case "repartition" =>
        val partitionCount = getOptional(query, "partitions").map(_.asInt)
        def defaultPartitionCount = spark.conf.get("spark.sql.shuffle.partitions").toInt
        if (keys.isEmpty) input.repartition(partitionCount.getOrElse(defaultPartitionCount))
        else partitionCount.fold(input.repartition(keys: _*))(input.repartition(_, keys: _*))
      case "coalesce" => input.coalesce(query.get("partitions").asInt)
      case "sort" if query.get("global").asBoolean => input.orderBy(order: _*)
      case "sort" => input.sortWithinPartitions(order: _*)
      case "limit" => input.limit(clampToInt(query.get("rows")))
      case "aggregate" =>
        buildNamedColumns("functions", buildAggregation) match {
          case Nil => input.select(keys: _*).distinct()
          case first :: rest => input.groupBy(keys: _*).agg(first, rest: _*)
        }
      case "window" =>
        val window = Window
          .partitionBy(quoteColumns(query.at("/window/keys")): _*)
          .orderBy(getElements(query.at("/window/order")).map(buildSortOrder): _*)
        appendColumn(row_number().over(window), query.at("/names/0"))
      case "join" =>
        // The right keys take the names of the left keys, and are then output only once.
        val keyNames = listKeyNames(query.get("condition"))
        val left = buildFrame(query.get("left"))
        val right = keyNames.foldLeft(buildFrame(query.get("right"))) { case (frame, (leftName, rightName)) =>
          frame.withColumnRenamed(rightName, leftName)
        }
        val hint = query.at("/hints/1")
        val hintedRight = if (hint.isNull) right else right.hint(getJoinHint(hint.asText))
        left.join(hintedRight, keyNames.map(_._1), query.get("join_type").asText)
      case "union" => getElements(query.get("inputs")).map(buildFrame).reduce(_ union _)
    }
  }

  /** Checkpoints under the warehouse directory, the only one known to be shared by the driver and all executors. */
  private def checkpoint(frame: DataFrame): DataFrame = {
    spark.sparkContext.setCheckpointDir(spark.conf.get("spark.sql.warehouse.dir") + "/checkpoints")
    frame.checkpoint()
  }

  protected def getJoinHint(strategy: String): String = strategy match {
    case "sort_merge" => "merge"
    case "broadcast" => "broadcast"
    case "shuffled_hash" => "shuffle_hash"
  }

  protected def buildAggregation(node: JsonNode): Column = {
    def argument = buildExpression(node.at("/arguments/0"))
    node.get("function").asText match {
      case "sum" => sum(argument)
      case "count" => count(lit(1))
      case "collect_list" => collect_list(argument)
      case "collect_set" => collect_set(argument)
    }
  }

  protected def buildExpression(node: JsonNode): Column = parseVariant(node) match {
    case ("column", name) => quoteColumn(name)
    case ("literal", literal) if literal.get("data_type").asText == "boolean" => lit(literal.at("/value/long").asLong == 1)
    case ("literal", literal) => buildLiteral(literal.get("value"))
    case ("cast", cast) => buildExpression(cast.get("operand")).cast(cast.get("data_type").asText)
    case ("compare", comparison) if comparison.get("operator").asText == "less_or_equal" =>
      buildExpression(comparison.get("left")) <= buildExpression(comparison.get("right"))
    case ("not", operand) => !buildExpression(operand)
    case ("is_null", operand) => buildExpression(operand).isNull
    case ("in", test) => buildExpression(test.get("operand")).isin(getElements(test.get("values")).map(buildLiteral): _*)
    case ("coalesce", operands) => coalesce(getElements(operands).map(buildExpression): _*)
    case ("case", choice) =>
      val branch = getElements(choice.at("/branches/0")).map(buildExpression)
      buildIf(branch(0), branch(1), buildExpression(choice.get("otherwise")))
    case ("hash_modulo", hash) =>
      pmod(xxhash64(quoteColumns(hash.get("columns")): _*), lit(hash.get("modulus").asLong))
    case ("slice", arguments) => slice(quoteColumn(arguments.get("list")), 1, clampToInt(arguments.get("length")))
  }
}

object Queries {
  /** Quotes `name`, so that `.` and `*` in it are literal characters. */
  def quoteName(name: String): String = "`" + name.replace("`", "``") + "`"

  def quoteColumn(name: String): Column = col(quoteName(name))

  def quoteColumn(name: JsonNode): Column = quoteColumn(name.asText)

  def buildIf(condition: Column, whenTrue: Column, whenFalse: Column): Column =
    call_function("if", condition, whenTrue, whenFalse)

  private def quoteColumns(names: JsonNode): List[Column] = getElements(names).map(name => quoteColumn(name))

  private def buildLiteral(value: JsonNode): Column = parseVariant(value) match {
    case ("long", number) => lit(number.asLong)
    case ("string", text) => lit(text.asText)
  }

  /** The left and the right column of each equality in a join condition. */
  private def listKeyNames(condition: JsonNode): List[(String, String)] = parseVariant(condition) match {
    case ("and", operands) => getElements(operands).flatMap(listKeyNames)
    case ("compare", equality) => List((equality.at("/left/column").asText, equality.at("/right/column").asText))
  }

  private def buildSortOrder(node: JsonNode): Column =
    if (node.get("descending").asBoolean) quoteColumn(node.get("column")).desc else quoteColumn(node.get("column")).asc

  private def clampToInt(count: JsonNode): Int = if (count.canConvertToInt) count.asInt else Int.MaxValue
}
